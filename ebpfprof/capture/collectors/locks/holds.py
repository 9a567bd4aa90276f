"""Weighs each hold of a lock by the window in which it began."""

import numpy as np

from ebpfprof.capture.collectors.intervals import INTERVAL, intervals_of
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.arrays import Rows

_FORGET_NS = 5 * 10**9


class Holds:
    """Holds are arrays of `struct hold`."""

    def __init__(self) -> None:
        self._ended: list[Rows] = []
        self._first_slices: dict[int, Window] = {}
        self._latest: dict[int, Window] = {}
        """By PID."""
        self._told_until: dict[tuple[int, int], int] = {}
        """By thread id and start, for holds of which a part has been recorded."""

    def add(self, ended: Rows) -> None:
        if len(ended):
            self._ended.append(ended)

    def add_window(self, window: Window) -> None:
        self._first_slices.setdefault(window.number, window)
        self._latest[window.image.pid] = window

    def take(self, unfinished: Rows, trap_ns: int, now: int) -> Rows:
        """Intervals of all that is new. `unfinished` must be older than the last `add`."""
        holds = np.concatenate([unfinished[:0], *self._ended], dtype=unfinished.dtype)
        placed = np.isin(holds["window"], list(self._first_slices))
        self._ended = [holds[~placed & (holds["end"] > now - _FORGET_NS)]]
        holds = holds[placed]
        unfinished = self._so_far(unfinished[~np.isin(unfinished["start"], holds["start"])])
        told, self._told_until = (
            self._told_until,
            {(int(hold["tid"]), int(hold["start"])): int(hold["end"]) for hold in unfinished},
        )
        holds = np.concatenate([holds, unfinished], dtype=holds.dtype)
        for index in np.flatnonzero(np.isin(holds["start"], [start for _, start in told])).tolist():
            tid, start = holds[["tid", "start"]][index].item()
            holds["start"][index] = told.get((tid, start), start)
        lengths = holds["end"].astype(np.int64) - holds["start"].astype(np.int64)
        intervals = self._scaled(holds, intervals_of(holds, lengths - trap_ns))
        self._forget(now)
        return intervals

    def _so_far(self, unfinished: Rows) -> Rows:
        """Those in probes that stay armed, up to the end of the latest slice."""
        for hold in unfinished:
            window = self._latest.get(int(hold["pid"]))
            stays = window and window.continuous and window.number == hold["window"]
            if window and stays and hold["start"] >= window.image.start:
                hold["end"] = window.end
        seen: Rows = unfinished[unfinished["end"] > unfinished["start"]]
        return seen

    def _scaled(self, holds: Rows, intervals: Rows) -> Rows:
        """A hold that began in a window stands for the time since the window before it too."""
        if not len(holds):
            return np.empty(0, INTERVAL)
        numbers, of_hold = np.unique(holds["window"], return_inverse=True)
        windows = [self._first_slices[number] for number in numbers.tolist()]
        scale = np.array([window.scale for window in windows])[of_hold]
        since, end = np.array([(window.since, window.end) for window in windows])[of_hold].T
        stands_for_more = (scale > 1) & (intervals["start"] <= end)
        for name, values in (
            ("weight", intervals["weight"] * scale),
            ("start", since),
            ("end", end),
        ):
            intervals[name][stands_for_more] = values[stands_for_more]
        return intervals

    def _forget(self, now: int) -> None:
        self._latest = {pid: w for pid, w in self._latest.items() if w.lingered > now - _FORGET_NS}
        current = {window.number for window in self._latest.values()}
        self._first_slices = {
            number: window
            for number, window in self._first_slices.items()
            if number in current or window.lingered > now - _FORGET_NS
        }
