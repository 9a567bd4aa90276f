"""The kernel's own statistics of how long BPF programs run."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ebpfprof.capture.kernel.libbpf import checked, library

_PERF_EVENT_PROGRAM = 7


@contextlib.contextmanager
def statistics_enabled() -> Iterator[None]:
    fd = checked(library().bpf_enable_stats(0))
    try:
        yield
    finally:
        os.close(fd)


def sampler_nanoseconds(profiler_pid: int) -> int:
    """The time so far in a profiler's perf event programs, on targets and on everything else."""
    total = 0
    for path in Path(f"/proc/{profiler_pid}/fdinfo").iterdir():
        with contextlib.suppress(OSError):
            fields = dict(re.findall(r"(\w+):\s+(\d+)\n", path.read_text()))
            if int(fields.get("prog_type", 0)) == _PERF_EVENT_PROGRAM:
                total += int(fields["run_time_ns"])
    return total
