"""Counts one process's collections and pauses, by generation, in bounded memory."""

import msgspec
import numpy as np

from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD
from ebpfprof.common.arrays import Rows
from ebpfprof.recording.gc import PAUSE_BOUNDS, Generation, Pause

_LONGEST_KEPT = 10


class PausedTime:
    """The time in which at least one pause was under way. Threads may pause in parallel."""

    def __init__(self) -> None:
        self.nanoseconds = self.end = 0

    def add(self, pauses: Rows) -> int:
        """Returns the time that these pauses add."""
        pauses = pauses[np.argsort(pauses["pause_start"])]
        starts, ends = pauses["pause_start"].astype(np.int64), pauses["time"].astype(np.int64)
        reached = np.maximum.accumulate(np.append(self.end, ends))
        added = int(np.maximum(ends - np.maximum(starts, reached[:-1]), 0).sum())
        self.nanoseconds, self.end = self.nanoseconds + added, int(reached[-1])
        return added


class PauseStatistics:
    def __init__(self, generations: tuple[str, ...], clock_start: int) -> None:
        self.generations = [Generation(name, 0, 0, 0, [], []) for name in generations]
        self.paused = PausedTime()
        self._paused_by_generation = [PausedTime() for _ in generations]
        self._clock_start = clock_start

    def add(self, rows: Rows) -> None:
        pauses = rows[rows["pause_start"] != ABSENT_WORD]
        self.paused.add(pauses)
        numbers = np.minimum(pauses["pause_generation"], len(self.generations) - 1)
        for number, before in enumerate(self.generations):
            total = before.joined(self._summarize(number, rows, pauses[numbers == number]))
            longest = total.longest[:_LONGEST_KEPT]
            self.generations[number] = msgspec.structs.replace(total, longest=longest)

    def _summarize(self, number: int, rows: Rows, pauses: Rows) -> Generation:
        lengths = (pauses["time"] - pauses["pause_start"]).astype(np.int64)
        buckets = PAUSE_BOUNDS[np.searchsorted(PAUSE_BOUNDS[:-1], lengths)]
        bounds, counts = np.unique(buckets, return_counts=True)
        longest = pauses[lengths.argsort()[-_LONGEST_KEPT:]][
            ["pause_start", "time", "pause_weight"]
        ]
        reclaimed = rows["reclaimed_objects"][rows["ended"] == number]
        reclaimed = reclaimed[reclaimed < ABSENT_WORD]
        return Generation(
            name=self.generations[number].name,
            collections=int(rows["collections"][rows["started"] == number].sum()),
            pause_ns=int(lengths.sum()),
            paused_ns=self._paused_by_generation[number].add(pauses),
            buckets=list(zip(bounds.tolist(), counts.tolist(), strict=True)),
            longest=[
                Pause(max(0, start - self._clock_start), end - start, weight)
                for start, end, weight in longest.tolist()
            ],
            reclaimed_objects=int(reclaimed.sum()) if len(reclaimed) else None,
        )
