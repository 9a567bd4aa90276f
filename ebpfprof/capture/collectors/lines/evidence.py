"""What is known of the lines that feed one growing holder."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import U64, Rows
from ebpfprof.common.units import SECOND
from ebpfprof.common.watchpoints import Births, Finding, Inquiry, Tail, Trigger, Watchpoint
from ebpfprof.recording.model import Unmeasured

_UNKNOWN_BIRTH = 1  # See bpf/probes/watch.bpf.c.
_ENOUGH_BIRTHS, _ENOUGH_STORES = 12, 3
_FEWEST_BIRTHS = 2
"""One sample could be a rare coincidence."""
_STORE_TURN = 4
_MOST_COST_NS = SECOND
_MOST_RUNS = 256
_SETTLED_NS = SECOND // 2
"""An entry that is younger may only be passing through the container."""
_REST_NS = 600 * SECOND


class Run(NamedTuple):
    time: int
    births: Births
    stacks: U64
    """Of each hit."""


class Suspect:
    def __init__(self, path: str, type_name: str) -> None:
        self.path, self.type = path, type_name
        self.watched_at = self.cost_ns = 0
        self._births, self._stores = Counter[int](), Counter[int]()
        """By stack. Each window counts once."""
        self._finding: Finding | None = None
        self._longest: int | None = None
        self._grows = self._shrinks = False
        self._waiting: deque[Run] = deque(maxlen=_MOST_RUNS)
        self._asked: list[Run] = []
        self._turn = self._born = self._stored = self._began = 0

    @property
    def proven_births(self) -> Counter[int]:
        return self._births if self._births.total() >= _FEWEST_BIRTHS else Counter()

    @property
    def proven_stores(self) -> Counter[int]:
        """If entries also leave, the lines that add most may not be those whose entries stay."""
        return Counter() if self._shrinks else self._stores

    def wants_window(self, now: int) -> bool:
        """When it has enough samples, or has cost enough, it rests for some minutes."""
        if now > self._began + _REST_NS:
            self._began, self._born, self._stored, self.cost_ns = now, 0, 0, 0
        wants = self._wants_births or self._wants_stores
        return self._grows and self.cost_ns < _MOST_COST_NS and wants

    def take_turn(self, now: int) -> tuple[list[Watchpoint], Tail | None]:
        """What its next window watches: births with the container's tail, or else the length."""
        assert self._finding
        container, turn = self._finding.container, self._turn
        self.watched_at, self._turn = now, turn + 1
        if self._wants_births and (turn % _STORE_TURN or not self._wants_stores):
            return self._finding.watchpoints, container.tail
        return [Watchpoint(Trigger.LENGTH, container.length_at, container.length_at)], None

    def add_stores(self, hits: Rows) -> None:
        changes = np.diff(hits["word"])
        self._shrinks |= bool((changes < 0).any())
        if stacks := _measured(hits["stack"][1:][changes > 0]):
            self._stores.update(stacks)
            self._stored += 1

    def add_births(self, hits: Rows) -> None:
        for run in np.split(hits, np.flatnonzero(hits["word"] == _UNKNOWN_BIRTH)):
            if births := _births(run):
                self._waiting.append(Run(int(run["time"][-1]), births, run["stack"].copy()))

    def inquiry(self, now: int) -> Inquiry:
        self._asked = [run for run in self._waiting if run.time < now - _SETTLED_NS]
        for _ in self._asked:
            self._waiting.popleft()
        return Inquiry(self.path, self.type, [run.births for run in self._asked])

    def answered(self, finding: Finding | None) -> None:
        self._finding, asked, self._asked = finding, self._asked, []
        if finding is None:
            self._grows = False
            return
        length = finding.container.length
        self._grows = self._longest is not None and length > self._longest
        self._longest = max(length, self._longest or 0)
        for run, kept in zip(asked, finding.kept, strict=True):
            if stacks := _measured(run.stacks[kept]):
                self._births.update(stacks)
                self._born += 1

    @property
    def _wants_births(self) -> bool:
        return bool(self._finding and self._finding.watchpoints) and self._born < _ENOUGH_BIRTHS

    @property
    def _wants_stores(self) -> bool:
        return self._stored < _ENOUGH_STORES and not self._shrinks


def _measured(stacks: U64) -> set[int]:
    return set(stacks[stacks > max(Unmeasured)].tolist())


def _births(hits: Rows) -> Births | None:
    """None unless an entry was added after the first hit."""
    entries = np.column_stack([hits["tag"], hits["value"]])
    entered = np.unique(entries, axis=0, return_index=True)[1]
    if not len(entered := entered[(entered > 0) & (hits["value"][entered] != 0)]):
        return None
    addresses, from_end = np.unique(hits["word"][::-1], return_index=True)
    tags, keys, values = (hits[name][entered] for name in ("tag", "key", "value"))
    return Births(addresses, len(hits) - 1 - from_end, entered, tags, keys, values, len(hits))
