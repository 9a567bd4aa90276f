"""The time in the kernel is the BPF run-time statistic of the sampler over its number of samples,
on a C program that spins 30 frames deep, as the median of three runs; warm is 9,999 Hz.

The first complete stack is timed from the start of `ebpfprof attach`, with an empty cache of
tables, until a reader of the recording sees a complete stack; the median of three runs.
Memory is the highest summed PSS of the three processes, read every 50 ms, plus the BPF maps, with
the dashboard's server running; rings count twice. CPU only is `--heap off --no-gc`.
"""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench import bpf_time, workloads
from bench.figures import Figure
from ebpfprof.capture.process import procfs
from ebpfprof.common.errors import UserError
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import profiling
from tests.conftest import PROGRAMS

TITLE = "Unwinding, start-up and memory"
_OTHER_FRAMES = 6  # _start to main, the last `recurse`, and `spin`


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "shapes"
    subprocess.run(["gcc", "-O2", PROGRAMS / "shapes.c", "-o", program], check=True)
    with profiling.started([program, 600, 30 - _OTHER_FRAMES]) as target:
        for what, hz, seconds, limit in (("warm", 9999, 1, 5), ("at 99 Hz", 99, 4, 25)):
            cost = statistics.median(_sample_us(folder, target.pid, hz, seconds) for _ in range(3))
            yield Figure(f"30 frames, {what}", f"{cost:.1f} µs", "", f"{limit} µs", cost <= limit)
    for mode, flags in (("CPU only", ["--heap", "off", "--no-gc"]), ("default flags", [])):
        for name, limit in (("python3", 1), ("clang", 2)):
            delay = statistics.median(_first_stack_s(folder, name, flags) for _ in range(3))
            what = f"First complete stack, {name}, {mode}"
            yield Figure(what, f"{delay:.2f} s", "", f"{limit} s", delay <= limit)
        for name in ("python3", "redis", "clang"):
            peak = _peak_memory(folder, name, flags) / 1e6
            what = f"Peak memory, {name}, {mode}"
            yield Figure(what, f"{peak:.0f} MB", "", "150 MB", peak <= 150)


def _sample_us(folder: Path, pid: int, hz: int, seconds: float) -> float:
    path, flags = folder / "cost", [*profiling.CPU_ONLY, "--no-web", "--force", "--hz", hz]
    with bpf_time.statistics_enabled(), profiling.attached(path, pid, flags=flags) as profile:
        time.sleep(seconds)
        spent = bpf_time.sampler_nanoseconds(profile.process.pid)
    assert len(profile.stacks.most_common(1)[0][0]) == 1 + 30
    return float(spent / profile.report["cpu"]["samples"] / 1e3)


def _first_stack_s(folder: Path, name: str, flags: list[str]) -> float:
    path, cold = folder / f"{time.time_ns()}", {"EBPFPROF_CACHE_DIR": f"{folder}/{time.time_ns()}"}
    with workloads.running(name, folder) as pid:
        began = time.monotonic()
        command = [*profiling.EBPFPROF, "attach", pid, "-o", path, *flags]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with profiling.started(command, env=profiling.ENVIRONMENT | cold, **quiet):
            while not _has_complete_stack(path):
                time.sleep(0.03)
            return time.monotonic() - began


def _has_complete_stack(path: Path) -> bool:
    with contextlib.suppress(UserError), Recording.open(path) as recording:
        return query.health(recording, Selection()).complete > 0
    return False


def _peak_memory(folder: Path, name: str, flags: list[str]) -> int:
    peak, flags = 0, [*flags, "--force", "-d", "5"]
    with (
        workloads.running(name, folder) as pid,
        profiling.attached(folder / "memory", pid, flags=flags) as profile,
    ):
        collector = profile.process.pid
        while profile.process.poll() is None:
            children = procfs.read(collector, f"task/{collector}/children").split()
            processes = sum(map(procfs.proportional_bytes, [collector, *map(int, children)]))
            peak = max(peak, processes + _map_bytes(collector))
            time.sleep(0.05)
    return peak


def _map_bytes(pid: int) -> int:
    maps = {}
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fdinfo"):
            words = procfs.read(pid, f"fdinfo/{fd}").split()
            if "map_id:" in words:
                maps[words[words.index("map_id:") + 1]] = int(words[words.index("memlock:") + 1])
    return sum(maps.values())
