"""Each tool attaches for 30 s at 999 Hz. Ours is `attach --heap off --no-gc` with the dashboard's
server running, then `export --format folded`; the peer is `perf record --call-graph dwarf`, then
`perf script`. Both have run once before, so our cache of tables is warm. CPU time is that
of the tool's own processes, start-up included; neither side's time in the sampling interrupt is in
it. The cost of a further sample is the difference from a 2 s run, over the difference in samples.
One pair of runs each. On clang `perf script` gets `--no-inline`, without which it takes minutes.
"""

import os
import re
import subprocess
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from bench import workloads
from bench.figures import Figure
from tests import profiling

TITLE = "CPU profiles beside perf"
SECONDS, SHORT_SECONDS, HZ = 30, 2, 999
_SIZE_TARGETS = {"redis": 100, "clang": 25}


class Cost(NamedTuple):
    seconds: float
    samples: int
    size: int


def measure(folder: Path) -> Iterator[Figure]:
    for name in ("perl", "redis", "clang"):
        yield from compare(folder, name)


def compare(folder: Path, name: str) -> Iterator[Figure]:
    _ours(folder, name, 1)
    _perf(folder, name, 1)
    ours_short, theirs_short, ours, theirs = (
        tool(folder, name, seconds)
        for seconds in (SHORT_SECONDS, SECONDS)
        for tool in (_ours, _perf)
    )
    totals = f"{ours.seconds:.2f} s", f"{theirs.seconds:.2f} s"
    yield Figure(f"CPU time, {name}", *totals, "less than perf", ours.seconds < theirs.seconds)
    each = [
        (long.seconds - short.seconds) / (long.samples - short.samples) * 1e6
        for long, short in ((ours, ours_short), (theirs, theirs_short))
    ]
    costs = f"{each[0]:.1f} µs", f"{each[1]:.0f} µs"
    yield Figure(f"A further sample, {name}", *costs, "1/5 of perf", each[0] <= each[1] / 5)
    if times := _SIZE_TARGETS.get(name):
        sizes = f"{ours.size / 1e6:.2f} MB", f"{theirs.size / 1e6:.0f} MB"
        yield Figure(
            f"File, {name}", *sizes, f"1/{times} of perf", ours.size * times <= theirs.size
        )


def _ours(folder: Path, name: str, seconds: int) -> Cost:
    path = folder / "ours"
    flags = [*profiling.CPU_ONLY, "--hz", HZ, "-d", seconds, "-o", path, "--force"]
    with workloads.running(name, folder) as pid:
        spent = _cpu_seconds([*profiling.EBPFPROF, "attach", pid, *flags])[0]
    spent += _cpu_seconds([*profiling.EBPFPROF, "export", path, "--format", "folded"])[0]
    return Cost(spent, profiling.Profile(path).report["cpu"]["samples"], path.stat().st_size)


def _perf(folder: Path, name: str, seconds: int) -> Cost:
    path = folder / "perf.data"
    flags = ["-e", "cpu-clock", "-F", HZ, "--call-graph", "dwarf", "--no-buildid-cache", "-o", path]
    with workloads.running(name, folder) as pid:
        spent, said = _cpu_seconds(["perf", "record", *flags, "-p", pid, "--", "sleep", seconds])
    inlining = ["--no-inline"] if name == "clang" else []
    spent += _cpu_seconds(["perf", "script", *inlining, "-i", path])[0]
    size = path.stat().st_size
    path.unlink()
    return Cost(spent, int(re.findall(r"\((\d+) samples\)", said)[0]), size)


def _cpu_seconds(command: Sequence[object]) -> tuple[float, str]:
    """With the children that it waited for; and its stderr."""
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with profiling.started(command, env=profiling.ENVIRONMENT, **pipes) as process:
        said = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, said
    return usage.ru_utime + usage.ru_stime, said
