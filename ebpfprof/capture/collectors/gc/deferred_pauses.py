"""Finds a cause for the pauses that a runtime puts off until the program is between tasks.

Such a pause is blamed on one of its thread's allocations since the pause before, drawn in
proportion to their bytes. The last one would not do: it is always from the end of a task.
"""

import random
from collections.abc import Iterator

import numpy as np

from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD
from ebpfprof.common.arrays import U64, Rows
from ebpfprof.recording.model import Unmeasured

_SAMPLE = np.dtype([("time", "u8"), ("tid", "u4"), ("stack", "u8"), ("bytes", "u8")])
_KEPT_SAMPLES = 1 << 13
_EARLIER_SAMPLES = 16
"""These stand in if windows have seen no allocation since the last pause."""
_KEPT_THREADS = 1024


class DeferredPauses:
    def __init__(self) -> None:
        self._samples: Rows = np.zeros(0, _SAMPLE)
        self._pauses: list[Rows] = []
        self._last_pauses: dict[tuple[int, int], int] = {}
        """By thread and generation."""

    def add(self, rows: Rows) -> None:
        """Rows of `struct gc_event`."""
        sampled = rows[list(_SAMPLE.names or ())][rows["bytes"] > 0].astype(_SAMPLE)
        samples = np.concatenate([self._samples, sampled])
        self._samples = samples[samples["time"].argsort(kind="stable")][-_KEPT_SAMPLES:]
        if len(pauses := rows[rows["pause_start"] != ABSENT_WORD]):
            self._pauses.append(pauses)

    def take_pauses(self) -> Iterator[Rows]:
        """The pauses, with stacks for the deferred ones. Add the samples of their time first."""
        batches, self._pauses = self._pauses, []
        for pauses in batches:
            deferred = (pauses["pause_stack"] == 0) & (pauses["pause_weight"] > 0)
            for tid in np.unique(pauses["tid"][deferred]).tolist():
                own = pauses["tid"] == tid
                samples = self._samples[self._samples["tid"] == tid]
                drawn = self._draw(samples, self._previous(tid, pauses[own]), pauses["time"][own])
                pauses["pause_stack"][own & deferred] = drawn[deferred[own]]
            yield pauses

    def _previous(self, tid: int, pauses: Rows) -> U64:
        """For each pause, when its generation was last collected."""
        if len(self._last_pauses) > _KEPT_THREADS:
            self._last_pauses.clear()
        previous = np.zeros(len(pauses), np.uint64)
        for index, (time, oldest) in enumerate(pauses[["time", "pause_generation"]].tolist()):
            previous[index] = self._last_pauses.get((tid, oldest), 0)
            self._last_pauses.update({(tid, generation): time for generation in range(oldest + 1)})
        return previous

    def _draw(self, samples: Rows, since: U64, until: U64) -> U64:
        if not len(samples):
            return np.full(len(until), Unmeasured.SKIPPED, np.uint64)
        first, end = (samples["time"].searchsorted(times, "right") for times in (since, until))
        first = np.where(first < end, first, np.maximum(end - _EARLIER_SAMPLES, 0))
        running = np.append(0.0, np.cumsum(samples["bytes"], dtype=np.float64))
        marks = np.array([*map(random.uniform, running[first], running[end])])
        chosen = np.minimum(running.searchsorted(marks, "right"), end) - 1
        return np.where(end > 0, samples["stack"][chosen], np.uint64(Unmeasured.SKIPPED))
