"""A probe slows each later fork of its process by `PROBED_FORK_NS`, also between windows."""

from ebpfprof.capture.budget import FORKS
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.prices import PROBED_FORK_NS
from ebpfprof.capture.process import procfs

_FEW_FORKS = 50
_LEAST_LOAD = 0.1
"""Cores. The average over a long life may be far below what a process uses now."""


class ProbedForks:
    """Charges that cost to the budget, from a process's first probe to its exec or exit."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._paid: dict[int, tuple[int, int]] = {}
        """What `_forks` last returned for each PID."""

    def note_probed(self) -> None:
        for pid in set(self._context.arming.probed) - self._paid.keys():
            self._paid[pid] = _forks(self._context, pid)

    def pay(self) -> None:
        context = self._context
        for pid, (began, paid) in list(self._paid.items()):
            since, forks = self._paid[pid] = _forks(context, pid)
            is_same = since == began
            if not is_same and pid not in context.arming.probed:
                del self._paid[pid]
            elif new := forks - paid * is_same:
                context.budget.charge(FORKS.name, new * PROBED_FORK_NS)
            if not since:
                self._paid.pop(pid, None)


def forks_too_often(context: Context, pid: int, now: int) -> bool:
    """Whether a first probe would take half of the budget for the process and its children."""
    (since, forks), limit = _forks(context, pid), context.budget.limit
    if limit is None or forks < _FEW_FORKS:
        return False
    load = procfs.stat(pid).family_cpu_ns / (procfs.age_nanoseconds(pid) or 1)
    return forks * PROBED_FORK_NS > limit / 2 * max(load, _LEAST_LOAD) * (now - since)


def _forks(context: Context, pid: int) -> tuple[int, int]:
    """When BPF began to count the process's forks, and their number. Zeros if it is unknown."""
    entry = context.bpf.core.maps["processes"].get(pid)
    return (0, 0) if entry is None else (int(entry["born"]), int(entry["copies"]))
