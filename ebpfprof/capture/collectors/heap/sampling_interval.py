"""Chooses how many bytes lie between two samples, from what a sample was measured to cost."""

import numpy as np

from ebpfprof.common.arrays import Rows

_BUCKETS = 65
_CANDIDATES = np.unique(np.geomspace(1, 2**32, 129).astype(np.int64))
_ROOMY_BLOCKS = 32768
_BLOCKS_PER_DOUBLING = 4096


class SamplingInterval:
    def __init__(self) -> None:
        self._blocks = np.zeros(_BUCKETS)
        self._bytes = np.zeros(_BUCKETS)
        self._periods = 0.0

    def observe(self, allocated: Rows) -> None:
        """Takes one period's tallies. The past fades by half."""
        buckets = allocated["bucket"].astype(np.int64)
        self._blocks = self._blocks / 2 + np.bincount(buckets, allocated["blocks"], _BUCKETS)
        self._bytes = self._bytes / 2 + np.bincount(buckets, allocated["bytes"], _BUCKETS)
        self._periods = self._periods / 2 + 1

    def choose(self, share: float, free_samples: float, tracked: int) -> int:
        """The smallest interval that samples `share` of the calls, or `free_samples` a period.

        0 samples every call. As the map of live blocks fills the interval doubles again and
        again, so that a leak is followed for ever and the map is never full.
        """
        crowding = max(tracked - _ROOMY_BLOCKS, 0) / _BLOCKS_PER_DOUBLING
        least = int(16 * 2 ** min(crowding, 28)) if crowding else 0
        allowed = max(share * self._blocks.sum(), free_samples * self._periods)
        if allowed >= self._blocks.sum():
            return max(least, int(self._blocks.sum() > free_samples * self._periods))
        samples = np.minimum(self._blocks, self._bytes / _CANDIDATES[:, None]).sum(axis=1)
        affordable = _CANDIDATES[samples <= allowed]
        return max(least, int(affordable[0] if len(affordable) else _CANDIDATES[-1]))
