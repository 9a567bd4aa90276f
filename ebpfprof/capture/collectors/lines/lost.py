"""What is known of the lines that make lost objects of one type.

They enter no container, so they are known again by their contents. Another line may make objects
that look the same, and whose slots the lost ones take. Then most of that line's objects are not
found lost, or the windows seem to show more lost objects being made than the snapshots gain.
"""

import time
from collections import Counter

import numpy as np

from ebpfprof.capture.collectors.lines.evidence import UNKNOWN_BIRTH, Run, Suspect
from ebpfprof.capture.collectors.lines.window import Plan, Window
from ebpfprof.common.snapshots import LOST
from ebpfprof.common.watchpoints import CONTENT_WORDS, Answer, Births, Inquiry

_FEWEST_WINDOWS = 3
_LEAST_LOST_SHARE = 0.75


class LostSuspect(Suspect):
    def __init__(self, type_name: str) -> None:
        super().__init__(LOST, type_name)
        self._half_full_ns: int | None = None
        """A window that fills up has stopped before the contents of its objects can be read."""
        self._first: tuple[int, int] | None = None
        """A time, and how many objects were lost by then."""
        self._lost_per_ns = 0.0
        self._inquired_at = self._watched_ns = self._found = self._windows = 0

    @property
    def proven_births(self) -> Counter[int]:
        # Only the first half of a window counts, so this allows twice the snapshots' rate.
        is_plausible = self._found <= self._lost_per_ns * self._watched_ns
        return self._births if is_plausible and self._windows >= _FEWEST_WINDOWS else Counter()

    def take_turn(self, now: int, cost_ns: int) -> Plan:
        plan = super().take_turn(now, cost_ns)
        return plan._replace(reads_contents=True, longest_ns=self._half_full_ns)

    def add(self, window: Window) -> None:
        hits, lasted_ns = window.hits, window.closed_at - window.opened_at
        if window.is_full and len(hits):
            self._half_full_ns = (int(hits["time"][-1]) - window.opened_at) // 2
        elif self._half_full_ns:
            self._half_full_ns += self._half_full_ns // 4
        if window.is_full:
            return
        self._watched_ns += lasted_ns
        run = np.split(hits, np.flatnonzero(hits["word"] == UNKNOWN_BIRTH) + 1)[-1]
        addresses, from_end = np.unique(run["word"][::-1], return_index=True)
        born, unread = len(run) - 1 - from_end, np.zeros(CONTENT_WORDS, np.int64)
        if contents := [window.contents.get(at, unread) for at in run["time"][born].tolist()]:
            none = unread[:0]
            births = Births(addresses, born, none, none, none, none, len(run), np.hstack(contents))
            stacks, origins = run["stack"].copy(), run["origin"].copy()
            self._waiting.append(Run(window.closed_at, births, stacks, origins))

    def inquiry(self, now: int) -> Inquiry:
        """It takes two snapshots to say that an object is lost."""
        before, self._inquired_at = self._inquired_at, now
        return self._inquiry_until(before)

    def _grows_in(self, finding: Answer, is_rising: bool) -> bool:
        now = time.monotonic_ns()
        if self._first and now > self._first[0]:
            self._lost_per_ns = (finding.lost - self._first[1]) / (now - self._first[0])
        elif is_rising:
            self._first = now, finding.lost
        return is_rising

    def _credit(self, run: Run, kept: list[int]) -> None:
        # An object from a window's second half may only have been in use.
        half = run.births.hits // 2
        kept = [hit for hit in kept if hit < half]
        self._found += len(kept)
        survivors = Counter(run.stacks[run.births.born[run.births.born < half]].tolist())
        lost = Counter(run.stacks[kept].tolist())
        self._origins.update(set(run.origins[kept].tolist()))
        mostly = {stack for stack, n in lost.items() if n >= _LEAST_LOST_SHARE * survivors[stack]}
        born = self._born
        super()._credit(run, [hit for hit in kept if int(run.stacks[hit]) in mostly])
        self._windows += self._born - born

    @property
    def _wants_stores(self) -> bool:
        return False
