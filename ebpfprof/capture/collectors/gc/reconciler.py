"""Adjusts one process's allocation samples so that they add up to its runtime's own counter."""

import numpy as np

from ebpfprof.common.arrays import Rows
from ebpfprof.recording.model import Unmeasured

_PATIENCE_NS = 3 * 10**9


class Reconciler:
    """For one unit, bytes or objects. Samples are arrays of `struct event`."""

    def __init__(self, blank: Rows) -> None:
        """`blank` is one event with the process and the profile."""
        self._blank, self._samples = blank, blank[:0]
        self._estimated = False
        self._readings = np.zeros((0, 2), np.int64)
        self._first: tuple[int, ...] | None = None
        self._last: tuple[int, ...] = (0, 0)
        self._explained = self._settled_at = 0
        self._counted = 0
        self.recorded = 0

    def add_samples(self, samples: Rows, estimated: bool) -> None:
        """`estimated` ones were scaled up from windows, in which probes slow the program."""
        self._samples = np.concatenate([self._samples, samples], dtype=samples.dtype)
        self._estimated |= estimated and len(samples) > 0

    def add_totals(self, times: Rows, totals: Rows) -> None:
        """Readings of the runtime's counter."""
        self._readings = np.concatenate([self._readings, np.c_[times, totals].astype(np.int64)])

    def add_increases(self, times: Rows, amounts: Rows) -> None:
        """For a runtime without a counter. Samples are scaled up to these, which come in order."""
        self.add_totals(times, np.cumsum(np.append(self._counted, amounts))[1:])
        self._counted += int(amounts.sum())

    def settle(self, horizon: int, now: int, final: bool) -> Rows:
        """The events to record. All samples before `horizon` have been added."""
        unexplained = self._first and self._last[1] - self._first[1] > self._explained
        if not (len(self._samples) or len(self._readings) or unexplained):
            self._settled_at = now
            return self._samples
        readings = self._readings[self._readings[:, 0].argsort()]
        usable = final | (readings[:, 0] <= max(horizon, now - _PATIENCE_NS))
        self._readings, samples = readings[~usable], self._samples
        if usable.any():
            self._last = max(self._last, tuple(readings[usable][-1].tolist()))
        if self._first is None and len(readings):
            self._first = tuple(readings[0].tolist())
        if self._first is None:
            self._samples = samples[:0]
            return self._record(samples)
        (start, base), (read_at, total) = self._first, max(self._first, self._last)
        times = samples["time"]
        # Samples pass unchecked if they precede the first reading, or have waited too long for one.
        stale = final | ((times < now - _PATIENCE_NS) & (not len(self._readings)))
        unchecked = (times <= start) | ((times > read_at) & stale)
        checked = ~unchecked & (times <= read_at)
        ready = [samples[unchecked]]
        # Windows may yet bring samples that explain the growth.
        if final or checked.any() or now - max(self._settled_at, start) > _PATIENCE_NS:
            ready.append(self._reconcile(samples[checked], total - base - self._explained, read_at))
            self._settled_at = now
        self._explained += int(samples["weight"][unchecked & (times > start)].sum())
        self._samples = samples[~unchecked & ~checked]
        return self._record(np.concatenate(ready, dtype=samples.dtype))

    def _reconcile(self, samples: Rows, owed: int, time: int) -> Rows:
        owed, seen = max(owed, 0), int(samples["weight"].sum())
        if seen and (self._estimated or self._counted or seen > owed):
            running = np.round(np.cumsum(samples["weight"]) * (owed / seen)).astype(np.int64)
            samples["weight"], seen = np.diff(running, prepend=0), int(running[-1])
        rest = self._blank.copy()
        rest["time"], rest["stack"], rest["weight"] = time, Unmeasured.SKIPPED, owed - seen
        self._explained += owed
        self._estimated = False
        return np.concatenate([samples, rest], dtype=samples.dtype)

    def _record(self, events: Rows) -> Rows:
        self.recorded += int(events["weight"].sum())
        return events[events["weight"] > 0]
