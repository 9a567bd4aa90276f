"""What counts as a fault: an exception other than BadBinary, a warning, a hang, or much memory."""

import resource
import signal
import warnings
from contextlib import contextmanager
from pathlib import Path

from ebpfprof.worker.elf.file import BadBinary

CPU_SECONDS = 5
MEMORY_BYTES = 256 << 20


class Hang(BaseException):
    """Not an Exception, so that no parser can swallow it."""


def attempt(parse, data):
    """How much the parser found, or None if it refused the input. Any fault is raised."""
    try:
        with bounded(CPU_SECONDS, MEMORY_BYTES), warnings.catch_warnings(action="error"):
            return parse(data)
    except BadBinary:
        return None


@contextmanager
def bounded(seconds, memory):
    """Limits CPU time, which a busy machine does not stretch, and the growth of memory."""

    def hang(*_):
        raise Hang(f"more than {seconds} s of CPU time")

    in_use = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    before = resource.getrlimit(resource.RLIMIT_DATA)
    handler = signal.signal(signal.SIGVTALRM, hang)
    resource.setrlimit(resource.RLIMIT_DATA, (in_use + memory, before[1]))
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        resource.setrlimit(resource.RLIMIT_DATA, before)
        signal.signal(signal.SIGVTALRM, handler)
