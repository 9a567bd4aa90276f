"""Weighs each hold of a lock by the window in which it began."""

import numpy as np

from ebpfprof.capture.collectors.intervals import INTERVAL, intervals_of
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.arrays import Rows

_FORGET_NS = 5 * 10**9


class Holds:
    """Holds are arrays of `struct hold`."""

    def __init__(self) -> None:
        self._early: list[Rows] = []
        """Holds that have ended before their window was reported."""
        self._first_slices: dict[int, Window] = {}
        self._latest: dict[int, Window] = {}
        """By PID."""
        self._recorded_until: dict[tuple[int, int], int] = {}
        """By thread id and start, for holds of which a part has been recorded."""

    def add_window(self, window: Window) -> None:
        self._first_slices.setdefault(window.number, window)
        self._latest[window.image.pid] = window

    def take(self, unfinished: Rows, ended: Rows, trap_ns: int, now: int) -> Rows:
        """The intervals that are not yet recorded. Read `unfinished` before `ended`."""
        holds = np.concatenate([*self._early, ended], dtype=ended.dtype)
        placed = np.isin(holds["window"], list(self._first_slices))
        self._early = [holds[~placed & (holds["end"] > now - _FORGET_NS)]]
        holds = holds[placed]
        unfinished = self._so_far(unfinished[~np.isin(unfinished["start"], holds["start"])])
        recorded = self._recorded_until
        self._recorded_until = {(int(h["tid"]), int(h["start"])): int(h["end"]) for h in unfinished}
        holds = np.concatenate([holds, unfinished], dtype=holds.dtype)
        starts = [start for _, start in recorded]
        for index in np.flatnonzero(np.isin(holds["start"], starts)).tolist():
            tid, start = holds[["tid", "start"]][index].item()
            holds["start"][index] = recorded.get((tid, start), start)
        lengths = holds["end"].astype(np.int64) - holds["start"].astype(np.int64)
        intervals = self._scaled(holds, intervals_of(holds, lengths - trap_ns))
        self._forget(now)
        return intervals

    def _so_far(self, unfinished: Rows) -> Rows:
        """Cuts them at the end of the latest slice. Drops those whose probes do not stay armed."""
        for hold in unfinished:
            window = self._latest.get(int(hold["pid"]))
            stays = window and window.continuous and window.number == hold["window"]
            if window and stays and hold["start"] >= window.image.start:
                hold["end"] = window.end
        seen: Rows = unfinished[unfinished["end"] > unfinished["start"]]
        return seen

    def _scaled(self, holds: Rows, intervals: Rows) -> Rows:
        """Scales up the holds that began in a window, to cover the gap before that window."""
        if not len(holds):
            return np.empty(0, INTERVAL)
        numbers, of_hold = np.unique(holds["window"], return_inverse=True)
        windows = [self._first_slices[number] for number in numbers.tolist()]
        scale = np.array([window.scale for window in windows])[of_hold]
        since, end = np.array([(window.since, window.end) for window in windows])[of_hold].T
        scaled = (scale > 1) & (intervals["start"] <= end)
        intervals["weight"][scaled] *= scale[scaled]
        intervals["start"][scaled], intervals["end"][scaled] = since[scaled], end[scaled]
        return intervals

    def _forget(self, now: int) -> None:
        self._latest = {pid: w for pid, w in self._latest.items() if w.lingered > now - _FORGET_NS}
        current = {window.number for window in self._latest.values()}
        self._first_slices = {
            number: window
            for number, window in self._first_slices.items()
            if number in current or window.lingered > now - _FORGET_NS
        }
