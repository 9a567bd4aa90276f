"""Follows one process's blocks that outlived their windows, whose frees the probes mostly miss.

A survivor stands for the many like it that were allocated between windows. One that is `continued`
does not: it is a large block, older than its window, that a resize has brought to light. Each
window may meet it again, and it may grow in between.
"""

from collections import Counter
from typing import NamedTuple

import numpy as np

from ebpfprof.capture.collectors.heap.allocators import Allocator
from ebpfprof.capture.collectors.heap.sums import Sums
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.common.arrays import I64, U32, U64, Bools, Rows
from ebpfprof.common.units import SECOND
from ebpfprof.recording.heap_facts import HORIZON_NS, SETTLING_SLICES, SLICES, Survivors

WORDS: int = types_of("heap").struct("survivor")["words"].shape[0]
"""The number of hashed words in a fingerprint."""
SURVIVOR = np.dtype(
    [
        *[(name, np.uint64) for name in ("key", "address", "size", "stack", "header")],
        ("born", np.int64),
        ("passed", np.int64),  # when it last looked allocated; 0 before its first check
        ("looked", np.int64),  # when it was last checked, or found to be paged out
        ("weight", np.float64),
        ("first", np.uint32, WORDS),
        ("latest", np.uint32, WORDS),
        ("tid", np.uint32),
        ("window", np.uint32),  # 0 if the probes stayed armed, and so saw that it lasted
        ("allocator", np.uint8),
        ("written", np.uint8),
        ("frees_silently", np.bool_),  # its allocator leaves no mark on a freed block
        ("fingerprinted", np.bool_),
        ("continued", np.bool_),
        ("awaited", np.bool_),  # it is continued, and its successor's window may still be open
        ("came_back", np.bool_),
        ("doubted", np.bool_),
    ],
    align=True,
)
_DEATH = np.dtype([("stack", "u8"), ("born", "i8"), ("age", "i8"), ("blind", "?"), ("plain", "?")])
"""A `blind` block still looked intact. A `plain` one had no identifying word."""

_MOST_NEW = 4096
_MOST_CHECKS = 8192
_MOST_DEATHS = 65536
_FIRST_CHECK_NS = SECOND // 4
_FREE_LIST_WORDS = 2
_MOST_CHANGED_WORDS = 2
_FAR_FEWER = 10


class Inspection(NamedTuple):
    """What was read of some blocks in the target's memory."""

    words: U32
    """As `take_fingerprint` in bpf/probes/heap_blocks.h hashes them."""
    header: U64
    freed: Bools
    """It is not mapped, or the allocator's own records say so."""
    paged_out: Bools
    """It is in swap or in a file, and so was not read."""


class SurvivorSet:
    def __init__(self) -> None:
        self.blocks: Rows = np.zeros(0, SURVIVOR)
        self._deaths: Rows = np.zeros(0, _DEATH)
        self._checked: Counter[int] = Counter()
        """By stack: the blocks that have had a first check."""
        self._passed: Counter[int] = Counter()

    def admit(self, new: Rows, room: int) -> U64:
        """Returns the keys of the blocks that are not watched after all."""
        new, refused = self._thinned(new, _MOST_NEW)
        new["passed"][new["continued"]] = new["born"][new["continued"]]
        self.blocks, dropped = self._thinned(np.append(self.blocks, new), room)
        return np.concatenate([refused, dropped, self._drop_superseded()])

    def drop_resized(self) -> U64:
        """Removes the continued blocks that a later window has met, and returns their keys."""
        return self._drop(self.blocks["continued"] & self.blocks["came_back"])

    def due(self, now: int, span_ns: int) -> I64:
        """A block is checked whenever its age has doubled, and eight times in the period."""
        born, passed = self.blocks["born"], self.blocks["passed"]
        wait = np.where(passed > 0, np.minimum(passed - born, span_ns // 8), _FIRST_CHECK_NS)
        urgent = self.blocks["came_back"] | self.blocks["doubted"] | self.blocks["continued"]
        due = np.flatnonzero(urgent | (now >= np.maximum(passed, born) + wait))
        return due[self.blocks["looked"][due].argsort()[:_MOST_CHECKS]]

    def judge(self, checked: I64, seen: Inspection, now: int) -> U64:
        """Takes in what `inspect` saw of some blocks, and returns the keys of those now dead."""
        self.blocks["looked"][checked] = now
        # Of a block that is paged out nothing is new, unless its address has come back.
        known = ~seen.paged_out | self.blocks["came_back"][checked]
        checked, seen = checked[known], Inspection(*(column[known] for column in seen))
        blocks = self.blocks[checked]
        late = ~blocks["fingerprinted"]
        blocks["first"][late] = blocks["latest"][late] = seen.words[late]
        blocks["header"][late], blocks["fingerprinted"] = seen.header[late], True
        grown = blocks["continued"] & (blocks["allocator"] == Allocator.GLIBC) & ~seen.freed
        blocks["size"][grown] += (seen.header[grown] >> 3) - (blocks["header"][grown] >> 3) << 3
        blocks["header"][grown] = seen.header[grown]

        changed = seen.words != blocks["first"]
        # A live block may be written to. It is still itself while it keeps a word that is its own.
        itself = ~changed.any(axis=1)
        touched = np.flatnonzero(~itself & (changed.sum(axis=1) <= _MOST_CHANGED_WORDS))
        itself[touched] = (self._identifying(blocks[touched]) & ~changed[touched]).any(axis=1)
        # Its first words may instead have become links of a free list, unless they keep changing.
        links = changed[:, :_FREE_LIST_WORDS]
        running = (seen.words != blocks["latest"])[:, :_FREE_LIST_WORDS]
        looks_live = itself & ~seen.freed & ~seen.paged_out & ~(links & ~running).any(axis=1)
        blocks["doubted"] = (links & (blocks["latest"] == blocks["first"])[:, :2]).any(axis=1)
        blocks["latest"] = seen.words

        awaited = blocks["continued"] & blocks["came_back"] & ~blocks["awaited"]
        dead, blocks["awaited"] = (~looks_live | blocks["came_back"]) & ~awaited, awaited
        ended = dead & ~blocks["continued"]
        self._record_deaths(blocks[ended], (looks_live & ~blocks["doubted"])[ended], now)
        first = (blocks["passed"] == 0) & (dead | ~blocks["doubted"])
        self._checked.update(blocks["stack"][first].tolist())
        self._passed.update(blocks["stack"][first & ~dead].tolist())
        blocks["passed"][~blocks["doubted"]] = now
        self.blocks[checked] = blocks
        self.blocks = np.delete(self.blocks, checked[dead])
        keys: U64 = blocks["key"][dead]
        return keys

    def trusted(self) -> Rows:
        """Those that looked allocated when they were last checked, and not like another stack's."""
        live = self.blocks[self.blocks["passed"] > 0]
        own: Rows = live[~self._maybe_taken_over(live)]
        return own

    def level(self, evidence: dict[int, Survivors], most_bytes: float) -> Sums:
        """The blocks and bytes that the survivors stand for, by stack and thread."""
        recycled = np.array([key for key, found in evidence.items() if found.recycled], np.uint64)
        continued = self.blocks[self.blocks["continued"]]
        live = self.blocks[(self.blocks["passed"] > 0) & ~self.blocks["continued"]]
        live = live[~np.isin(live["stack"], recycled) & ~self._maybe_taken_over(live)]
        # One window may merely have cut off blocks that come back alike. A second would see that.
        pairs = np.unique(live[["stack", "window"]][live["window"] > 0])
        stacks, windows = np.unique(pairs["stack"], return_counts=True)
        live = live[(live["window"] == 0) | np.isin(live["stack"], stacks[windows > 1])]
        estimate = live["weight"] @ live["size"]
        room = max(most_bytes - continued["weight"] @ continued["size"], 0)
        live["weight"] *= min(1, room / max(estimate, 1))
        live = np.append(live, continued)
        weights = np.rint(live["weight"])
        return Sums.of(live["stack"], live["tid"], weights, weights * live["size"]).plus()

    def evidence(self, start: int, end: int) -> dict[int, Survivors]:
        """By stack key. `Survivors.stack` is 0, as the stacks have no indexes yet."""
        span = max(end - start, 1)
        live = self.blocks[(self.blocks["passed"] > 0) & (self.blocks["born"] >= start)]
        live = live[~live["continued"]]
        deaths = self._deaths[self._deaths["born"] >= start]
        stacks, owners = np.unique(np.append(live["stack"], deaths["stack"]), return_inverse=True)
        of_live, of_dead = owners[: len(live)], owners[len(live) :]
        cells = of_live * SLICES + np.minimum((live["born"] - start) * SLICES // span, SLICES - 1)
        own = ~self._maybe_taken_over(live)
        intact, sizes = (
            np.bincount(cells, weights, len(stacks) * SLICES).reshape(-1, SLICES).astype(np.int64)
            for weights in (own, own * live["weight"] * live["size"])
        )
        alike = np.bincount(of_live[~own], minlength=len(stacks))
        late, blind = deaths["age"] >= span * SETTLING_SLICES // SLICES, deaths["blind"]
        *fates, plain = (
            np.bincount(of_dead[fate], minlength=len(stacks)).tolist()
            for fate in (late & ~blind, blind, late & blind, late & deaths["plain"])
        )
        verifiable = np.bincount(of_live[live["frees_silently"]], minlength=len(stacks)) == 0
        rest = *fates, verifiable.tolist(), alike.tolist(), plain
        columns = zip(intact.tolist(), sizes.tolist(), *rest, strict=True)
        return {key: Survivors(0, *row) for key, row in zip(stacks.tolist(), columns, strict=True)}

    def _drop_superseded(self) -> U64:
        """Removes the continued blocks that one from a later window of their stack stands for.

        Only glibc's headers show whether a block has moved unseen. Elsewhere that is assumed.
        """
        chosen = self.blocks["continued"].copy()
        own = self.blocks[chosen]
        stacks, owners = np.unique(own["stack"], return_inverse=True)
        latest = np.zeros(len(stacks), np.uint32)
        np.maximum.at(latest, owners, own["window"])
        moved = own["came_back"] | (own["allocator"] != Allocator.GLIBC)
        chosen[self.blocks["continued"]] = moved & (own["window"] < latest[owners])
        return self._drop(chosen)

    def _drop(self, chosen: Bools) -> U64:
        keys: U64 = self.blocks["key"][chosen]
        if len(keys):
            self.blocks = self.blocks[~chosen]
        return keys

    def _maybe_taken_over(self, live: Rows) -> Bools:
        """Those that look like the blocks of a stack that keeps far more of its survivors.

        They may have been freed unseen, and their addresses given to that stack. A later window
        would show that only if it came while they were being passed around.
        """
        stacks, owners = np.unique(live["stack"], return_inverse=True)
        shares = [self._passed[key] / max(self._checked[key], 1) for key in stacks.tolist()]
        staying = np.array(shares)[owners]
        looks = np.column_stack([(live["size"] + 15) // 16, live["first"][:, _FREE_LIST_WORDS:]])
        _, kinds = np.unique(looks, axis=0, return_inverse=True)
        most = np.zeros(len(live))
        np.maximum.at(most, kinds, staying)
        taken: Bools = (staying * _FAR_FEWER < most[kinds]) & (live["window"] > 0)
        return taken

    def _identifying(self, blocks: Rows) -> Bools:
        """The words that were written after allocation and that no sibling has in that place."""
        siblings = self.blocks[np.isin(self.blocks["stack"], blocks["stack"])]
        known, asked = (
            (rows["stack"][:, None] + np.arange(WORDS, dtype=np.uint64) << np.uint64(32))
            | rows["first"]
            for rows in (siblings, blocks)
        )
        known = np.sort(known, axis=None)
        alone = known.searchsorted(asked, "right") - known.searchsorted(asked) == 1
        identifying: Bools = alone & (blocks["written"][:, None] >> np.arange(WORDS) & 1 == 1)
        return identifying

    def _record_deaths(self, blocks: Rows, blind: Bools, now: int) -> None:
        deaths = np.zeros(len(blocks), _DEATH)
        deaths["stack"], deaths["born"], deaths["blind"] = blocks["stack"], blocks["born"], blind
        deaths["age"] = np.maximum(blocks["passed"] - blocks["born"], 0)
        old = deaths["age"] > SECOND
        windowed = old & (blocks["window"] > 0)
        deaths["plain"][windowed] = ~self._identifying(blocks[windowed]).any(axis=1)
        deaths = np.append(self._deaths, deaths[blind | old])
        deaths = deaths[deaths["born"] > now - HORIZON_NS]
        self._deaths = deaths[self._fair_share(deaths["stack"], _MOST_DEATHS)[0]]

    def _thinned(self, blocks: Rows, room: int) -> tuple[Rows, U64]:
        kept, factors = self._fair_share(blocks["stack"], room)
        blocks["weight"] *= factors
        return blocks[kept], blocks["key"][~kept]

    def _fair_share(self, stacks: U64, room: int) -> tuple[Bools, np.ndarray]:
        """Chooses blocks to keep, with the factor for each one's weight. Only the most common
        stacks lose blocks, since a leak may have few."""
        if len(stacks) <= room:
            return np.ones(len(stacks), np.bool_), np.ones(len(stacks))
        _, owners, counts = np.unique(stacks, return_inverse=True, return_counts=True)
        most = float(counts.max())
        while np.minimum(counts, most).sum() > 0.8 * room:
            most *= 0.8
        factors = np.maximum(counts / most, 1)[owners]
        return np.random.default_rng().random(len(stacks)) * factors < 1, factors
