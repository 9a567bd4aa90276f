"""The interval around a process's totals, and an estimate for the time after its last window."""

import math
from typing import Any

import numpy as np

from ebpfprof.capture.collectors.heap.own_time import Bounded
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.arrays import Rows
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording.heap_facts import Margin

_LUCK = 3
"""Empty windows prove a pause once this many of them should have met an allocation."""


class _Total:
    """Sums the bytes, or the blocks, over all windows."""

    def __init__(self) -> None:
        self._sums = np.zeros(3)  # low, likely, high
        self._scaled = 0.0
        self._moments = np.zeros((2, 2))

    def add(self, sums: np.ndarray[Any, Any], span_ns: int) -> None:
        """`span_ns` is the time that a window stands for; 0 if nothing in it was missed."""
        self._sums += sums
        if span_ns:
            self._scaled += float(sums[1])
            pair = np.array([sums[1], span_ns], float)
            self._moments += np.outer(pair, pair)

    def add_unseen(self, amount: int) -> None:
        """Adds an amount that no window saw. It is uncertain, so the lower bound stays."""
        self._sums[1:] *= 1 + amount / max(self._sums[1], 1)

    def counted_share(self, cut_off: int) -> float:
        return 1 - (self._scaled + cut_off) / max(float(self._sums[1]) + cut_off, 1)

    def margin(
        self, windows: int, spans_ns: int, unwatched: Bounded, added: float, cut_off: int
    ) -> Margin:
        """`unwatched` is a share of these sums, and `added` the share already in the profiles."""
        total = max(float(self._sums[1]), 1)
        low, _, high = (self._sums / total).tolist()
        residual = np.array([1, -self._scaled / max(spans_ns, 1)])
        scatter = max(residual @ self._moments @ residual, 0) * windows / max(windows - 1, 1)
        # Few windows can agree by luck, so one more is taken to have been altogether different.
        guessed = (self._scaled / total + unwatched.likely) / (1 + unwatched.likely)
        return Margin(
            min(low * (1 + unwatched.low) / (1 + added), 1),
            max((high * (1 + unwatched.high) + cut_off / total) / (1 + added), 1),
            math.hypot(math.sqrt(scatter) / total, guessed / max(windows, 1)),
        )


class TotalsEstimator:
    def __init__(self) -> None:
        self._totals = {"bytes": _Total(), "blocks": _Total()}
        self.windows = 0
        """The windows between gaps that met an allocation."""
        self._spans_ns = self._met_until = 0
        self._cpu_ns = np.zeros(3)
        """The least, likely and most CPU time up to the last window that saw a call."""
        self._unwatched_cpu_ns = 0.0
        self._exposed_ns = self._exposures_ns = 0.0
        """The CPU time within windows: since the last one that saw a call, and until then."""
        self._skipped_ns = self._likely_skipped_ns = 0.0
        """CPU time of gaps after which the probes stayed armed, and what of it was not a pause."""
        self._added = 0.0

    def skip(self, cpu_ns: int) -> None:
        """Notes a gap that no window covers, because the probes stayed armed after it."""
        self._unwatched_cpu_ns += cpu_ns
        self._skipped_ns += self._unwatched_cpu_ns
        self._likely_skipped_ns += self._belief * self._unwatched_cpu_ns
        self._unwatched_cpu_ns = self._exposed_ns = 0

    def add_window(self, window: Window, cpu_ns: Bounded, *, armed: bool, met: bool) -> int:
        """Returns the time since the last window that `met` a call; 0 if `armed` or not `met`."""
        self._met_until = self._met_until or window.since
        if not armed:
            self._exposed_ns += cpu_ns.likely / window.scale
        if not (met or armed):
            self._unwatched_cpu_ns += cpu_ns.likely
            return 0
        self._cpu_ns += np.array(cpu_ns) + self._unwatched_cpu_ns
        self._exposures_ns += self._exposed_ns
        self._unwatched_cpu_ns = self._exposed_ns = 0
        span, self._met_until = window.end - self._met_until, window.end
        return 0 if armed else span

    def add_tallies(self, allocated: Rows) -> None:
        for number in np.unique(allocated["window"]).tolist():
            rows = allocated[allocated["window"] == number]
            scales = np.stack([rows["low"], rows["scale"], rows["high"]])
            span = int(rows["span"][0])
            for name, total in self._totals.items():
                total.add(scales @ rows[name], span)
            self.windows += span > 0
            self._spans_ns += span

    def add_arrears(self, blocks: int, size: int) -> None:
        self._totals["blocks"].add_unseen(blocks)
        self._totals["bytes"].add_unseen(size)

    def settle(self, gap_cpu_ns: int) -> float:
        """Returns the share to add to the profiles for the time that no window covers."""
        before, self._added = self._added, max(self._unwatched(gap_cpu_ns).likely, self._added)
        return self._added - before

    def counted_share(self, blocks: int, size: int) -> float:
        """What was seen while the probes stayed armed, of all. The arguments are as below."""
        totals = self._totals
        return min(totals["blocks"].counted_share(blocks), totals["bytes"].counted_share(size))

    def margins(self, gap_cpu_ns: int, blocks: int = 0, size: int = 0) -> dict[str, Margin]:
        """`blocks` and `size` are the most that was in the rest of the bursts that were cut off."""
        cut_off = {"blocks": blocks, "bytes": size}
        terms = self.windows, self._spans_ns, self._unwatched(gap_cpu_ns), self._added
        return {name: total.margin(*terms, cut_off[name]) for name, total in self._totals.items()}

    @property
    def _belief(self) -> float:
        """The probability that the process went on allocating, though windows were empty."""
        enough = _LUCK * max(self._exposures_ns / max(self.windows, 1), MILLISECOND)
        return min(1, enough / max(self._exposed_ns, 1))

    def _unwatched(self, gap_cpu_ns: int) -> Bounded:
        """What was allocated in the time that no window stands for, in proportion to the rest."""
        since = self._unwatched_cpu_ns + gap_cpu_ns
        likely = self._likely_skipped_ns + self._belief * since
        least, usual, most = np.maximum(self._cpu_ns, 1).tolist()
        return Bounded(likely / most / 2, likely / usual, (self._skipped_ns + since) / least)
