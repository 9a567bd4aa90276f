"""Counts one process's collections and pauses, by generation, in bounded memory."""

from collections import Counter

import numpy as np

from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD
from ebpfprof.common.arrays import Rows
from ebpfprof.recording.gc import PAUSE_BOUNDS, Generation, Pause

_LONGEST_KEPT = 10


class _PausedTime:
    """The time in which any of some pauses was under way: threads may pause side by side."""

    def __init__(self) -> None:
        self.nanoseconds = self.end = 0

    def add(self, pauses: Rows) -> None:
        pauses = pauses[np.argsort(pauses["pause_start"])]
        starts, ends = pauses["pause_start"].astype(np.int64), pauses["time"].astype(np.int64)
        reached = np.maximum.accumulate(np.append(self.end, ends))
        self.nanoseconds += int(np.maximum(ends - np.maximum(starts, reached[:-1]), 0).sum())
        self.end = int(reached[-1])


class _GenerationTally:
    def __init__(self) -> None:
        self.collections = self.pause_ns = 0
        self.span = _PausedTime()
        self.buckets: Counter[int] = Counter()
        self.longest: list[Pause] = []
        self.reclaimed_objects: int | None = None

    def add_pauses(self, rows: Rows, clock_start: int) -> None:
        lengths = (rows["time"] - rows["pause_start"]).astype(np.int64)
        self.pause_ns += int(lengths.sum())
        self.span.add(rows)
        buckets = PAUSE_BOUNDS[np.searchsorted(PAUSE_BOUNDS[:-1], lengths)]
        bounds, counts = np.unique(buckets, return_counts=True)
        self.buckets.update(dict(zip(bounds.tolist(), counts.tolist(), strict=True)))
        for at in np.argsort(lengths)[-_LONGEST_KEPT:].tolist():
            start = max(0, int(rows["pause_start"][at]) - clock_start)
            self.longest.append(Pause(start, int(lengths[at]), int(rows["pause_weight"][at])))
        self.longest = sorted(self.longest, key=lambda pause: -pause.ns)[:_LONGEST_KEPT]


class PauseStatistics:
    def __init__(self, generations: tuple[str, ...], clock_start: int) -> None:
        self._names, self._clock_start = generations, clock_start
        self._tallies = [_GenerationTally() for _ in generations]
        self._span = _PausedTime()

    @property
    def paused_ns(self) -> int:
        return self._span.nanoseconds

    @property
    def last_end(self) -> int:
        return self._span.end

    def add(self, rows: Rows) -> None:
        pauses = rows[rows["pause_start"] != ABSENT_WORD]
        self._span.add(pauses)
        generations = np.minimum(pauses["pause_generation"], len(self._tallies) - 1)
        for number, tally in enumerate(self._tallies):
            tally.collections += int(rows["collections"][rows["started"] == number].sum())
            if len(own := pauses[generations == number]):
                tally.add_pauses(own, self._clock_start)
            reclaimed = rows["reclaimed_objects"][rows["ended"] == number]
            if len(known := reclaimed[reclaimed < ABSENT_WORD]):
                tally.reclaimed_objects = (tally.reclaimed_objects or 0) + int(known.sum())

    def summaries(self) -> list[Generation]:
        return [
            Generation(
                name=name,
                collections=tally.collections,
                pause_ns=tally.pause_ns,
                paused_ns=tally.span.nanoseconds,
                buckets=sorted(tally.buckets.items()),
                longest=list(tally.longest),
                reclaimed_objects=tally.reclaimed_objects,
            )
            for name, tally in zip(self._names, self._tallies, strict=True)
        ]
