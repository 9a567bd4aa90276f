"""When the threads of this process's children did not run their own code, though they wanted to.

A runtime reads its clock a few instructions away from our probe. In between, the thread is in the
probe's trap, and it may lose its CPU to another thread or to the hypervisor. The kernel records
only one of the three. So a timer takes each thread's pulse in user mode, and all three miss beats.
"""

import contextlib
import mmap
import os
import struct
import threading
import time
from collections import defaultdict

import numpy as np

from ebpfprof.capture.kernel import perf
from tests import needs

_BEAT_NS = 250_000
"""In a virtual machine a beat can take a tenth of this."""
# From include/uapi/linux/perf_event.h.
_EXCLUDE_KERNEL, _CONTEXT_SWITCH = 1 << 5, 1 << 26
_THREAD_AND_TIME = 6
_DATA_HEAD, _DATA_TAIL = 1024, 1032
_SAMPLE, _SWITCH, _OUT, _PREEMPTED = 9, 14, 1 << 13, 1 << 14
_RECORD = struct.Struct("<IHHIIQ")
_RING_BYTES = 1 << 20


@contextlib.contextmanager
def recorded():
    """Yields a dict that is filled after the block: by thread, starts and ends in Unix time."""
    needs.root()
    flags = perf.Flag.INHERIT | perf.Flag.SAMPLE_ID_ALL | _EXCLUDE_KERNEL | _CONTEXT_SWITCH
    how = {"tid": 0, "flags": perf.Flag(flags), "sample_type": _THREAD_AND_TIME, "period": _BEAT_NS}
    with contextlib.ExitStack() as cleanup:
        streams, found, over = {}, {}, threading.Event()
        for cpu in perf.online_cpus():
            event = perf.open_event(perf.SOFTWARE, perf.CPU_CLOCK, cpu=cpu, **how)
            cleanup.callback(os.close, event)
            ring = cleanup.enter_context(mmap.mmap(event, mmap.PAGESIZE + _RING_BYTES))
            streams[cpu] = ring, bytearray()
        reader = threading.Thread(target=_drain, args=(streams.values(), over))
        reader.start()
        try:
            yield found
        finally:
            over.set()
            reader.join()
    threads = defaultdict(list)
    for _, data in streams.values():
        for tid, *moment in _moments(data):
            threads[tid].append(moment)
    epoch = time.time_ns() - time.monotonic_ns()
    for tid, moments in threads.items():
        found[tid] = epoch + np.array(list(_gaps(sorted(moments))), np.int64).reshape(-1, 2)


def _drain(streams, over):
    last = False
    while not last:
        last = over.wait(0.1)
        for ring, data in streams:
            head, tail = struct.unpack_from("<2Q", ring, _DATA_HEAD)
            start = mmap.PAGESIZE + tail % _RING_BYTES
            piece = ring[start : start + head - tail]
            data += piece + ring[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(piece)]
            struct.pack_into("<Q", ring, _DATA_TAIL, head)


def _moments(data):
    """The thread, the time, and whether it is a beat, or else whether it goes to sleep."""
    at = 0
    while at < len(data):
        kind, misc, size, _, tid, when = _RECORD.unpack_from(data, at)
        if kind in (_SAMPLE, _SWITCH):
            yield tid, when, kind == _SAMPLE, misc & (_OUT | _PREEMPTED) == _OUT
        at += size


def _gaps(moments):
    """A sleep is the thread's own wish, and no absence."""
    since = None
    for when, beats, sleeps in moments:
        if since is not None and (beats or sleeps) and when - since > 1.5 * _BEAT_NS:
            yield since, when
        if sleeps:
            since = None
        elif beats or since is None:
            since = when
