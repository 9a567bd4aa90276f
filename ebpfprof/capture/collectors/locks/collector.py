"""Probes the lock functions, and records each hold and the allocations made during it."""

import time
from collections.abc import Iterator, Mapping

import numpy as np

from ebpfprof.capture.collectors.intervals import record_intervals
from ebpfprof.capture.collectors.locks.holds import Holds
from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.collectors.records import make_events
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel import batches
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Pacing, Probe, Stay, Window
from ebpfprof.capture.probes.programs import LoadOptions
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.arrays import Rows
from ebpfprof.worker.jobs.sites import FindSites, Function, Sites

_FIRST_WINDOW = 0

Step = types_of("locks").enum_class("lock_step", "STEP_")
_STEPS = {
    **{
        f"pthread_{lock}_{manner}{mode}lock": Step.LOCK
        for lock, mode in (("mutex", ""), ("rwlock", "rd"), ("rwlock", "wr"))
        for manner in ("", "try", "timed", "clock")
    },
    **{f"pthread_{lock}_unlock": Step.UNLOCK for lock in ("mutex", "rwlock")},
    **{f"pthread_cond_{manner}wait": Step.WAIT for manner in ("", "timed", "clock")},
}
# Before glibc 2.34, libc has only stubs that lead to libpthread.
_LIBRARIES = ("libpthread", "libc.", "libc-", "ld-musl", "")


class LockCollector(ProbeCollector):
    name = "locks"
    pacing = Pacing(start_armed=True)

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._holds = Holds()
        self._allocations = context.bpf.core.maps["watched_allocations"]
        self._lock_windows = context.bpf.core.maps["lock_windows"]
        self._armed: dict[int, int] = {}
        """A copy of the map `lock_windows`."""
        self._at_start: set[int] | None = set()

    def wanted(self) -> FindSites:
        return FindSites(
            functions={name: 2 if step is Step.WAIT else 1 for name, step in _STEPS.items()},
            exits=True,
            early_exits=True,
            through_tail_calls=True,
            results=[name for name, step in _STEPS.items() if step is Step.LOCK],
        )

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        probes = _lock_probes(found)
        if probes and self._at_start is not None:
            self._at_start.add(image.pid)
        return probes

    def gave_up(self, image: Image, reason: str) -> None:
        super().gave_up(image, reason)
        self._disarmed(image.pid, time.monotonic_ns(), doubtful=True)

    def load_options(self) -> LoadOptions:
        return LoadOptions(ring=("holds", "hold"))

    def start(self) -> None:
        super().start()
        # No window has been reported yet, and a short command would be over before the first.
        for pid in self._at_start or ():
            self._stays_armed(pid, _FIRST_WINDOW)
        self._at_start = None

    def window_closed(self, window: Window) -> None:
        self._holds.add_window(window)
        image = window.image
        if not image.name:  # a command that has yet to exec
            return
        cycled = self.windowed(image) and not self.stopped
        wanted = not image.end and self.context.wants(self.name, image)
        if window.continuous and wanted and not cycled:
            self._stays_armed(image.pid, window.number)
        else:
            self._disarmed(image.pid, window.end, doubtful=cycled or not window.continuous)

    def collect(self, now: int) -> None:
        assert self.ring
        trap_ns = self.context.arming.calibrated.costs.emulated
        intervals = self._holds.take(self._unfinished(), self.ring.take(), trap_ns, now)
        record_intervals(self.context, "lock_held", intervals)
        self._record_allocations(now)

    def _stays_armed(self, pid: int, number: int) -> None:
        has_room = pid in self._armed or len(self._armed) < self._lock_windows.entries
        if has_room and self._armed.get(pid) != number:
            self._armed[pid] = number
            self._lock_windows.put(pid, number)

    def _disarmed(self, pid: int, now: int, *, doubtful: bool) -> None:
        """`doubtful`: since the probes went, threads may have taken and released locks unseen."""
        if self._armed.pop(pid, None) is not None:
            self._lock_windows.delete(pid)
            self._record_allocations(now, pid if doubtful else 0)

    def _unfinished(self) -> Rows:
        """The holds that have not ended. Also deletes the entries of threads that have exited."""
        table, images = self.bpf.maps["holders"], self.context.images
        tids, holders = batches.entries(table)
        running = np.isin(
            tids, [t for image in images if not image.end for t in image.live_threads]
        )
        # We may not have heard of a new thread yet.
        gone = [tid for tid in tids[~running].tolist() if not procfs.thread_name(tid)]
        batches.delete_all(table, np.array(gone, tids.dtype))
        holds: Rows = holders["holds"][running][holders["locks"][running] != 0]
        return holds

    def _record_allocations(self, now: int, doubtful: int = 0) -> None:
        sites, sums = batches.entries(self._allocations, delete=True)
        queue = self.context.events
        for count in ("watched", "locked"):
            kept = (sums[count] > 0) & (sites["pid"] != doubtful)
            columns = {name: sites[name][kept] for name in ("stack", "pid", "tid")}
            columns["weight"] = sums[count][kept]
            queue.add(make_events(queue, f"alloc_{count}", kept.sum(), time=now, **columns))


def _lock_probes(found: Mapping[Binary, Sites]) -> list[Probe]:
    """Only one binary is probed. Any other that has these functions forwards the calls to it."""
    for prefix in _LIBRARIES:
        for binary, sites in found.items():
            if binary.name.startswith(prefix) and sites.function("pthread_mutex_unlock"):
                probes = (p for f in sites.functions for p in _probes(binary, f))
                return list({(p.program, p.site.offset): p for p in probes}.values())
    return []


def _probes(binary: Binary, function: Function) -> Iterator[Probe]:
    """A function whose end cannot be seen is never taken to have acquired its lock."""
    step = next((_STEPS[name] for name in function.names if name in _STEPS), None)
    if step is None or function.clone:
        return
    stay = Stay.WINDOW if step is Step.LOCK else Stay.LINGER
    entry = function.entry if step is Step.UNLOCK else function.entry_apart
    yield Probe("enter_lock_call", binary, entry, step, stay=stay)
    for end in function.exits or ():
        if step is not Step.UNLOCK and not end.tail_call:
            tag, stay = (
                (Step.LOCKED, Stay.LINGER) if step is Step.LOCK else (Step.WOKEN, Stay.WINDOW)
            )
            yield Probe("leave_lock_call", binary, end.site, tag, stay=stay)
