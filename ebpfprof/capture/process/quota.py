"""For how long this process can count on a CPU, if its cgroup has a quota.

A cgroup that has used up its quota stands still for the rest of the period, usually 100 ms. The
kernel does not tell how much is left, but no more was used than in the last whole period.
"""

import os
import time
from collections import deque
from pathlib import Path
from typing import NamedTuple

from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.cgroups import cpu_cgroups
from ebpfprof.common.units import MILLISECOND, SECOND

_BUSY_PROCESSES = 3
"""The collector, the worker and the server may all turn busy at any moment."""
_STRANDED_NS = 4 * MILLISECOND
"""Quota that CPUs have been handed in advance is lost to the others."""
_CALM_NS = 10 * SECOND


class _Usage(NamedTuple):
    time: int
    cpu_ns: int
    throttles: int


class _Limit:
    """The CPU quota of one cgroup."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._history: deque[_Usage] = deque()
        self._throttled_at = -_CALM_NS

    def headroom_ns(self) -> int | None:
        if (limit := self._limit()) is None:
            self._history.clear()
            return None
        (quota, period), history = limit, self._history
        history.append(latest := self._usage())
        while len(history) > 1 and history[1].time <= latest.time - period:
            history.popleft()
        earlier = history[0]
        if latest.throttles > earlier.throttles:
            self._throttled_at = latest.time
        if quota >= period and latest.time - self._throttled_at > _CALM_NS:
            return None
        if earlier.time > latest.time - period or latest.throttles > earlier.throttles:
            return 0
        left = quota - (latest.cpu_ns - earlier.cpu_ns) - _STRANDED_NS
        return max(0, left // min(_BUSY_PROCESSES, os.cpu_count() or 1))

    def _limit(self) -> tuple[int, int] | None:
        """The quota and the period."""
        words = self._words("cpu.max") or self._words("cpu.cfs_quota_us")
        if not (words and words[0].isdigit()):
            return None
        period = words[1:] or self._words("cpu.cfs_period_us")
        return (int(words[0]) * 1000, int(period[0]) * 1000) if period else None

    def _usage(self) -> _Usage:
        words = self._words("cpu.stat")
        stat = dict(zip(words[::2], map(int, words[1::2]), strict=True))
        if "usage_usec" in stat:
            cpu_ns = stat["usage_usec"] * 1000
        else:  # Version 1 counts it only where `cpuacct` is mounted with `cpu`.
            members = {os.getpid(), *map(int, self._words("cgroup.procs"))}
            cpu_ns = int("".join(self._words("cpuacct.usage")) or 0)
            cpu_ns = cpu_ns or sum(map(procfs.cpu_nanoseconds, members))
        return _Usage(time.monotonic_ns(), cpu_ns, stat.get("nr_throttled", 0))

    def _words(self, name: str) -> list[str]:
        return read_setting(f"{self._folder}/{name}").split()


class Quota:
    """The quotas that we have and one target lacks. One that we share stops us both."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._limits: dict[Path, _Limit] = {}
        self._found_at = -SECOND

    def headroom_ns(self) -> int | None:
        """None if there is no quota, or one of a core or more that has not lately been reached."""
        if (now := time.monotonic_ns()) - self._found_at > SECOND:
            ours = set(cpu_cgroups(os.getpid())) - set(cpu_cgroups(self._pid))
            self._limits = {folder: self._limits.get(folder) or _Limit(folder) for folder in ours}
            self._found_at = now
        each = (limit.headroom_ns() for limit in self._limits.values())
        return min((headroom for headroom in each if headroom is not None), default=None)
