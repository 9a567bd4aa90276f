"""Shares each thread's exact waiting time among the stacks that were sampled from it."""

from collections import deque

import numpy as np

from ebpfprof.capture.collectors.intervals import INTERVAL, intervals_of, merged
from ebpfprof.capture.collectors.off_cpu.scheduler import WaitKind, Watch
from ebpfprof.common.arrays import Rows
from ebpfprof.recording.model import Unmeasured

_MOST_STRETCH = 4
"""No stack gets more than this many times what it is expected to stand for."""
_REMEMBERED_SWEEPS = 2


class WaitAttribution:
    """For one member of `struct wait_times`."""

    def __init__(self, part: str) -> None:
        self._part = part
        self._recent: deque[tuple[Rows, int]] = deque(maxlen=_REMEMBERED_SWEEPS)
        """What the last sweeps outside a pause found, and how much time they covered."""

    def intervals(self, records: Rows, length_ns: int, *, paused: bool) -> Rows:
        """`records` are all that came in the `length_ns` up to a sweep."""
        wanted = records["parts"][self._part] > 0
        if self._part != "locked":
            wanted &= records["watch"] == Watch.ALL
        records = records[wanted]
        kinds = records["kind"]
        waits, unsampled, unseen = (
            intervals_of(records[which], records["parts"][self._part][which])
            for which in (
                kinds <= WaitKind.ONGOING,
                kinds == WaitKind.UNSAMPLED,
                kinds == WaitKind.UNSEEN,
            )
        )
        single = records[kinds <= WaitKind.ONGOING]
        woken = waits["end"] - single["parts"]["queued"].astype(np.int64)
        if self._part != "locked":
            waits["end" if self._part == "blocked" else "start"] = woken
        claims = waits["weight"] * (single["one_in"] - 1)
        seen = np.concatenate([waits, *_share_out(unsampled, waits, claims)])
        if not paused:
            self._recent.append((merged(seen, np.zeros(len(seen), np.int64)), length_ns))
        return np.concatenate([seen, *self._estimate_paused(unseen, length_ns)])

    def _estimate_paused(self, unseen: Rows, length_ns: int) -> tuple[Rows, Rows]:
        """Assumes that during a pause each thread waited at the same stacks as just before it."""
        before = np.concatenate([np.empty(0, INTERVAL), *(rows for rows, _ in self._recent)])
        stretch = length_ns / max(1, sum(length for _, length in self._recent))
        return _share_out(unseen, before, before["weight"] * stretch)


def _share_out(sums: Rows, stacks: Rows, claims: np.ndarray) -> tuple[Rows, Rows]:
    """Divides each thread's sum among its stacks by their claims. The rest is `[skipped]`."""
    tasks, firsts, of_sums = np.unique(sums["task"], return_index=True, return_inverse=True)
    taking = (claims > 0) & np.isin(stacks["task"], tasks)
    shares, claims = stacks[taking], claims[taking]
    of_shares = tasks.searchsorted(shares["task"])
    available = np.bincount(of_sums, sums["weight"], len(tasks))
    claimed = np.bincount(of_shares, claims, len(tasks))
    given = np.minimum(available, _MOST_STRETCH * claimed)
    shares["weight"] = claims * given[of_shares] / claimed[of_shares]
    for name in ("start", "end"):
        shares[name] = sums[name][firsts][of_shares]
    left = sums.copy()
    left["weight"] *= 1 - given[of_sums] / available[of_sums]
    left["stack"] = Unmeasured.SKIPPED
    return merged(shares, np.zeros(len(shares), np.int64)), left
