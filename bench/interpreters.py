"""The time in the kernel is the BPF run-time statistic of the sampler over its number of samples,
on a script that spins 30 different functions deep, native frames included, as the median of three
runs; warm is 9,999 Hz. One profiler watches all the interpreters, which run in turn. The functions
are in one file, so their objects lie close together and share reads; scattered ones cost more.

By default py-spy stops the target for each sample, here at the same 99 Hz. A pause is a context
switch that the target, which never sleeps, makes of its own accord. py-spy's figure for a sample is
its own CPU time over its number of samples.
"""

import contextlib
import os
import re
import resource
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from bench import bpf_time
from bench.figures import Figure
from ebpfprof.capture.process import procfs
from tests import profiling
from tests.integration.runtimes.interpreters import PY_SPY, PYTHONS, RUBIES, stripped_python

TITLE = "Interpreted frames"
_DEPTH = 30
_SECONDS = 3
_PAIRED = "CPython 3.11"


class _Cost(NamedTuple):
    microseconds: float
    """For each sample."""
    pauses: float
    """In each second."""


def measure(folder: Path) -> Iterator[Figure]:
    with _stopped_targets(folder) as pids:
        warm_runs = [_ours(folder, pids, 9999, 0.3) for _ in range(3)]
        cold_runs = [_ours(folder, pids, 99, 1.5) for _ in range(3)]
        peer = _py_spy(folder, pids[_PAIRED])
    for name in pids:
        warm, cold = (
            statistics.median(run[name].microseconds for run in runs)
            for runs in (warm_runs, cold_runs)
        )
        yield Figure(f"{name}, 30 frames, warm", f"{warm:.1f} µs", "", "10 µs", warm <= 10)
        theirs = f"py-spy {peer.microseconds:.0f} µs" if name == _PAIRED else ""
        yield Figure(f"{name}, at 99 Hz", f"{cold:.1f} µs", theirs, "40 µs", cold <= 40)
    pauses = max(cost.pauses for run in cold_runs for cost in run.values())
    yield Figure("Pauses a second", f"{pauses:.0f}", f"py-spy {peer.pauses:.0f}", "0", not pauses)


@contextlib.contextmanager
def _stopped_targets(folder: Path) -> Iterator[dict[str, int]]:
    calls = [(f"level_{n}", f"level_{n + 1}") for n in range(2, _DEPTH)]
    in_python, in_ruby = folder / "deep.py", folder / "deep.rb"
    in_python.write_text(
        "".join(f"def {caller}():\n    return {callee}()\n" for caller, callee in calls)
        + f"def level_{_DEPTH}():\n    print(flush=True)\n    while True: pass\nlevel_2()\n"
    )
    in_ruby.write_text(
        "".join(f"def {caller} = {callee}\n" for caller, callee in calls)
        + f"def level_{_DEPTH} = (puts; $stdout.flush; nil while true)\nlevel_2\n"
    )
    commands = {f"Ruby {version}": [ruby, in_ruby] for version, ruby in RUBIES.items()}
    for minor in PYTHONS:
        (home := folder / f"python{minor}").mkdir()
        commands[f"CPython 3.{minor}"] = [stripped_python(minor, home), in_python]
    with contextlib.ExitStack() as stack:
        pids = {}
        for name, command in sorted(commands.items()):
            target = stack.enter_context(profiling.started(command, stdout=subprocess.PIPE))
            target.stdout.readline()
            target.send_signal(signal.SIGSTOP)
            pids[name] = target.pid
        yield pids


@contextlib.contextmanager
def _running(pid: int) -> Iterator[None]:
    os.kill(pid, signal.SIGCONT)
    yield
    os.kill(pid, signal.SIGSTOP)


def _pauses(pid: int) -> int:
    return int(procfs.read(pid, "status").partition("\nvoluntary_ctxt_switches:")[2].split()[0])


def _ours(folder: Path, pids: dict[str, int], hz: int, seconds: float) -> dict[str, _Cost]:
    flags = [*profiling.CPU_ONLY, "--no-web", "--force", "--hz", hz]
    spent, pauses = {}, {}
    with (
        bpf_time.statistics_enabled(),
        profiling.attached(folder / "cost", *pids.values(), flags=flags) as profile,
    ):
        time.sleep(1)
        for name, pid in pids.items():
            with _running(pid):
                time_before = bpf_time.sampler_nanoseconds(profile.process.pid)
                pauses_before = _pauses(pid)
                time.sleep(seconds)
                pauses[name] = (_pauses(pid) - pauses_before) / seconds
            spent[name] = bpf_time.sampler_nanoseconds(profile.process.pid) - time_before
    costs = {}
    for name, pid in pids.items():
        stacks = profile.folded("--pid", pid)
        assert profiling.under(stacks, "level_2", f"level_{_DEPTH}").total() > 0.99 * stacks.total()
        costs[name] = _Cost(spent[name] / 1e3 / (stacks.total() * hz / 1e9), pauses[name])
    return costs


def _py_spy(folder: Path, pid: int) -> _Cost:
    def children_seconds() -> float:
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    def record(seconds: int) -> tuple[float, int]:
        flags = ["-p", pid, "-r", 99, "-d", seconds, "-f", "raw", "-o", folder / "py-spy.txt"]
        start = children_seconds()
        said = subprocess.check_output([PY_SPY, "record", *map(str, flags)], text=True)
        return children_seconds() - start, int(re.findall(r"Samples: (\d+)", said)[0])

    with _running(pid):
        # The difference between a long run and a short one leaves its start-up out.
        (short_cpu, short_samples), before = record(1), _pauses(pid)
        cpu, samples = record(1 + _SECONDS)
        pauses = (_pauses(pid) - before) / (1 + _SECONDS)
    return _Cost((cpu - short_cpu) / (samples - short_samples) * 1e6, pauses)
