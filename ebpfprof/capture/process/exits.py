"""Records how the targets end, as bpf/include/exits.h reports it."""

import os
import signal

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.ring import Ring
from ebpfprof.capture.process.images import Images
from ebpfprof.capture.sink import RecordSink
from ebpfprof.common.arrays import Rows
from ebpfprof.common.text import c_string
from ebpfprof.recording.exits import ProcessExit

_CRASHES = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT}


class ExitRecorder:
    """A process without an image was too brief or too idle to be seen. There may be thousands a
    second, so such a one is recorded only if it crashed or was killed for memory."""

    def __init__(self, core: BpfObject, images: Images, sink: RecordSink) -> None:
        self._ring, self._dtype = Ring(core.maps["exits"]), core.types.struct("exit")
        self._images, self._sink = images, sink
        self._new: list[Rows] = []

    def fileno(self) -> int:
        return self._ring.fd

    def poll(self) -> None:
        """Call it before the sideband is read, which then has told of these processes' births."""
        if len(records := self._ring.read_array(self._dtype)):
            self._new.append(records)

    def record(self, now: int) -> None:
        """Call it after samples have been given their processes."""
        if not self._new:
            return
        records, self._new = np.concatenate(self._new, dtype=self._dtype), []
        # An exit may be reported twice, and the later fact replaces the earlier.
        records = records[records["oom_victim"].argsort(kind="stable")]
        for time, pages, pid, code, victim, name in records.tolist():
            number = os.WTERMSIG(code)
            # A process that is exiting anyway is made a victim too, to let it have its last pages.
            oom_killed = bool(victim) and number == signal.SIGKILL
            seen = self._images.knows(pid) and pid not in self._images.deferred.backlogs
            if seen or oom_killed or number in _CRASHES:
                process = self._sink.process_id(self._images.at(pid, time, now))
                ended = ProcessExit(
                    process,
                    c_string(bytes(name)),
                    self._sink.since_start(time),
                    None if number else os.WEXITSTATUS(code),
                    number or None,
                    oom_killed,
                    pages * PAGE_SIZE or None,
                )
                self._sink.emit(ended.record(process))
