"""What is known of the lines that feed one growing holder."""

from collections import Counter, deque
from typing import NamedTuple

import numpy as np

from ebpfprof.capture.collectors.lines.window import Plan, Window
from ebpfprof.capture.kernel.prices import WATCHPOINT_NS
from ebpfprof.common.arrays import U64, Rows
from ebpfprof.common.units import SECOND
from ebpfprof.common.watchpoints import Answer, Births, Inquiry, Trigger, Watchpoint
from ebpfprof.recording.model import Unmeasured

UNKNOWN_BIRTH = 1  # See bpf/probes/watch.bpf.c.
_ENOUGH_BIRTHS, _ENOUGH_STORES = 12, 3
_FEWEST_BIRTHS = 2
"""One sample could be a rare coincidence."""
_STORE_TURN, _STORE_HITS = 5, 16
_MOST_ORIGINS, _SHORTLY = 4, 48
_MOST_COST_NS = SECOND
_YIELD = 3
_MOST_RUNS = 256
_SETTLED_NS = SECOND // 2
"""An entry that is younger may only be passing through the container."""
_REST_NS = 600 * SECOND


class Run(NamedTuple):
    time: int
    births: Births
    stacks: U64
    origins: U64
    """Both are by hit."""


class Suspect:
    def __init__(self, path: str, type_name: str) -> None:
        self.path, self.type = path, type_name
        self.queued_at = 0
        """The suspect with the earliest gets the next window."""
        self._births, self._stores = Counter[int](), Counter[int]()
        """By stack. Each window counts once."""
        self._origins = Counter[int]()
        """Of the kept objects. A deep stack costs ten times as much as a hit without one."""
        self._guesses = Counter[int]()
        """The origins of objects that were made shortly before an entry, until one is proven."""
        self._finding: Answer | None = None
        self._longest: int | None = None
        self._grows = self._shrinks = self._saw_no_entry = False
        self._waiting: deque[Run] = deque(maxlen=_MOST_RUNS)
        self._asked: list[Run] = []
        self._turn = self._born = self._stored = self._began = self._cost_ns = self._walks_ns = 0

    @property
    def is_promising(self) -> bool:
        return self._grows or bool(self._births or self._stores)

    @property
    def proven_births(self) -> Counter[int]:
        return self._births if self._births.total() >= _FEWEST_BIRTHS else Counter()

    @property
    def proven_stores(self) -> Counter[int]:
        """If entries also leave, the lines that add most may not be those whose entries stay."""
        return Counter() if self._shrinks else self._stores

    @property
    def wants_late_start(self) -> bool:
        """A window that opens while the target sleeps sees only the start of a long request."""
        return self._saw_no_entry and self._turn % 3 > 0

    def is_resting(self, now: int) -> bool:
        """It does for some minutes, when it has enough samples or has cost enough."""
        if now > self._began + _REST_NS:
            self._began, self._born, self._stored, self._cost_ns = now, 0, 0, 0
            self._guesses.clear()
        return self._cost_ns > _MOST_COST_NS or not (self._wants_births or self._wants_stores)

    def wants_window(self, now: int) -> bool:
        return self._grows and not self.is_resting(now)

    def take_turn(self, now: int, cost_ns: int) -> Plan:
        """For its next window, which should cost about this much."""
        assert self._finding
        container, points = self._finding.container, self._finding.watchpoints
        self.queued_at, self._turn = now, self._turn + 1
        is_births_turn = self._wants_births and self._turn % _STORE_TURN != 2
        if container and self._wants_stores and not is_births_turn:
            length = Watchpoint(Trigger.LENGTH, container.length_at, container.length_at)
            return Plan([length], None, _STORE_HITS, cost_ns)
        origins = [at for at, _ in (self._origins or self._guesses).most_common(_MOST_ORIGINS)]
        # Without stacks a window sees more, and so finds the origins sooner.
        walks_ns = cost_ns * 2 // 3 if origins else 0
        hits = (cost_ns - min(self._walks_ns, walks_ns)) // WATCHPOINT_NS
        return Plan(points, container.tail if container else None, hits, walks_ns, origins)

    def pay(self, window: Window) -> None:
        """For one that has closed. A long one has kept the process's other suspects waiting."""
        self._cost_ns += window.cost_ns
        self.queued_at = window.closed_at + _YIELD * (window.closed_at - window.opened_at)
        if window.plan.origins:
            self._walks_ns = window.walks_ns

    def add(self, window: Window) -> None:
        """One that has seen every birth."""
        self.add_births(window.hits)

    def add_stores(self, hits: Rows) -> None:
        changes = np.diff(hits["word"])
        self._shrinks |= bool((changes < 0).any())
        if stacks := _measured(hits["stack"][1:][changes > 0]):
            self._stores.update(stacks)
            self._stored += 1

    def add_births(self, hits: Rows) -> None:
        self._saw_no_entry = True
        for run in np.split(hits, np.flatnonzero(hits["word"] == UNKNOWN_BIRTH)):
            if births := _births(run):
                self._saw_no_entry = False
                stacks, origins = run["stack"].copy(), run["origin"].copy()
                self._waiting.append(Run(int(run["time"][-1]), births, stacks, origins))
                leads = births.entered[:, None] - births.born
                near = ((leads > 0) & (leads <= _SHORTLY)).any(axis=0)
                self._guesses.update(origins[births.born[near]].tolist())

    def inquiry(self, now: int) -> Inquiry:
        return self._inquiry_until(now - _SETTLED_NS)

    def _inquiry_until(self, time: int) -> Inquiry:
        self._asked = [run for run in self._waiting if run.time < time]
        for _ in self._asked:
            self._waiting.popleft()
        return Inquiry(self.path, self.type, [run.births for run in self._asked])

    def answered(self, finding: Answer | None, is_rising: bool) -> None:
        self._finding, asked, self._asked = finding, self._asked, []
        if finding is None:
            self._grows = False
            self._waiting.extendleft(reversed(asked))  # The snapshot may have been torn.
            return
        self._grows = self._grows_in(finding, is_rising)
        for run, kept in zip(asked, finding.kept, strict=True):
            self._credit(run, kept)

    def _grows_in(self, finding: Answer, is_rising: bool) -> bool:
        assert finding.container
        length, longest = finding.container.length, self._longest
        self._longest = max(length, longest or 0)
        return is_rising if longest is None else length > longest

    def _credit(self, run: Run, kept: list[int]) -> None:
        self._origins.update(set(run.origins[kept].tolist()))
        if stacks := _measured(run.stacks[kept]):
            self._births.update(stacks)
            self._born += 1

    @property
    def _wants_births(self) -> bool:
        is_able = self._finding is None or bool(self._finding.watchpoints)
        return is_able and self._born < _ENOUGH_BIRTHS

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
