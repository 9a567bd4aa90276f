"""The kernel's own record of when this process's children had their CPU taken away."""

import contextlib
import mmap
import os
import struct
import time

from ebpfprof.kernel import perf
from tests import needs

# From include/uapi/linux/perf_event.h.
_CONTEXT_SWITCH = 1 << 26
_THREAD_AND_TIME = 6
_DATA_HEAD = 1024
_SWITCH, _OUT, _PREEMPTED = 14, 1 << 13, 1 << 14
_RECORD = struct.Struct("<IHHIIQ")
_RING_BYTES = 4 << 20


@contextlib.contextmanager
def recorded():
    """Yields a list that is filled after the block: (pid, start, end) in Unix nanoseconds."""
    needs.root()
    flags = perf.Flag(perf.Flag.INHERIT | perf.Flag.SAMPLE_ID_ALL | _CONTEXT_SWITCH)
    how = {"tid": 0, "flags": flags, "sample_type": _THREAD_AND_TIME}
    with contextlib.ExitStack() as cleanup:
        rings, found = [], []
        for cpu in perf.online_cpus():
            event = perf.open_event(perf.SOFTWARE, perf.DUMMY, cpu=cpu, **how)
            cleanup.callback(os.close, event)
            rings.append(cleanup.enter_context(mmap.mmap(event, mmap.PAGESIZE + _RING_BYTES)))
        yield found
        found += _intervals(sorted(switch for ring in rings for switch in _switches(ring)))


def _switches(ring):
    """Nobody empties the ring, so it never wraps."""
    (size,) = struct.unpack_from("<Q", ring, _DATA_HEAD)
    for kind, misc, _, pid, tid, at in _RECORD.iter_unpack(ring[mmap.PAGESIZE :][:size]):
        assert kind == _SWITCH
        yield at, pid, tid, misc


def _intervals(switches):
    epoch, waiting = time.time_ns() - time.monotonic_ns(), {}
    for at, pid, tid, misc in switches:
        if misc & _PREEMPTED:
            waiting[tid] = at
        elif not misc & _OUT and tid in waiting:
            yield pid, epoch + waiting.pop(tid), epoch + at
