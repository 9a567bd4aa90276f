"""The time in the kernel is the BPF run-time statistic of the sampler over its number of samples,
on a script that spins 30 different functions deep, native frames included, as the median of three
runs; warm is 9,999 Hz.

By default py-spy stops the target for each sample, here at the same 99 Hz. A pause is a context
switch that the target, which never sleeps, makes of its own accord. py-spy's figure for a sample is
its own CPU time over its number of samples.
"""

import re
import resource
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench import bpf_time
from bench.figures import Figure
from ebpfprof.process import procfs
from tests import profiling
from tests.runtimes.interpreters import PY_SPY, PYTHONS, RUBIES, stripped_python

TITLE = "Interpreted frames"
_DEPTH = 30
_SECONDS = 3


def measure(folder: Path) -> Iterator[Figure]:
    calls = [(f"level_{n}", f"level_{n + 1}") for n in range(2, _DEPTH)]
    in_python, in_ruby = folder / "deep.py", folder / "deep.rb"
    in_python.write_text(
        "".join(f"def {caller}():\n    return {callee}()\n" for caller, callee in calls)
        + f"def level_{_DEPTH}():\n    while True:\n        pass\nlevel_2()\n"
    )
    in_ruby.write_text(
        "".join(f"def {caller} = {callee}\n" for caller, callee in calls)
        + f"def level_{_DEPTH} = (nil while true)\nlevel_2\n"
    )
    commands = {f"Ruby {version}": [ruby, in_ruby] for version, ruby in RUBIES.items()}
    for minor in PYTHONS:
        (home := folder / f"python{minor}").mkdir()
        commands[f"CPython 3.{minor}"] = [stripped_python(minor, home), in_python]

    for name, command in sorted(commands.items()):
        with profiling.started(command) as target:
            time.sleep(0.3)
            warm = statistics.median(_ours(folder, target.pid, 9999, 0.5)[0] for _ in range(3))
            yield Figure(f"{name}, 30 frames, warm", f"{warm:.1f} µs", "", "10 µs", warm <= 10)
            costs, pauses = zip(*(_ours(folder, target.pid, 99, 2) for _ in range(3)), strict=True)
            cost, peer = statistics.median(costs), ""
            if name == "CPython 3.11":
                peer_cost, peer_pauses = _py_spy(folder, target.pid)
                peer, paused = f"py-spy {peer_cost:.0f} µs", f"py-spy {peer_pauses:.0f}"
                what = f"{name}, pauses a second"
                yield Figure(what, f"{max(pauses):.0f}", paused, "0", max(pauses) == 0)
            yield Figure(f"{name}, at 99 Hz", f"{cost:.1f} µs", peer, "40 µs", cost <= 40)


def _pauses(pid: int) -> int:
    return int(procfs.read(pid, "status").partition("\nvoluntary_ctxt_switches:")[2].split()[0])


def _ours(folder: Path, pid: int, hz: int, seconds: float) -> tuple[float, float]:
    """Microseconds a sample, and pauses a second."""
    path, flags = folder / "cost", [*profiling.CPU_ONLY, "--no-web", "--force", "--hz", hz]
    before = _pauses(pid)
    with bpf_time.statistics_enabled(), profiling.attached(path, pid, flags=flags) as profile:
        time.sleep(seconds)
        spent = bpf_time.sampler_nanoseconds(profile.process.pid)
    assert profile.share("level_2", f"level_{_DEPTH}") > 0.99
    return spent / profile.report["cpu"]["samples"] / 1e3, (_pauses(pid) - before) / seconds


def _py_spy(folder: Path, pid: int) -> tuple[float, float]:
    def children_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def record(seconds: int) -> tuple[float, int]:
        flags = ["-p", pid, "-r", 99, "-d", seconds, "-f", "raw", "-o", folder / "py-spy.txt"]
        start = children_seconds()
        said = subprocess.check_output([PY_SPY, "record", *map(str, flags)], text=True)
        return children_seconds() - start, int(re.findall(r"Samples: (\d+)", said)[0])

    # The difference between a long run and a short one leaves its start-up out.
    (short_cpu, short_samples), before = record(1), _pauses(pid)
    cpu, samples = record(1 + _SECONDS)
    pauses = (_pauses(pid) - before) / (1 + _SECONDS)
    return (cpu - short_cpu) / (samples - short_samples) * 1e6, pauses
