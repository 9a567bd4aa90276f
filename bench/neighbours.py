"""Three copies of a loop share one CPU for 6 s while `ebpfprof attach` watches one with default
flags. The added CPU is its CPU time for each round, with its children's, over that of the other
two; a figure is the median of 5 runs. A command is a fork, an exec of /bin/true and a wait; bash
runs that and a pipe to sed. The collector's own CPU time includes discarding the news of the other
two copies.

A bystander runs each loop for half a second, alone and while ebpfprof is attached to another
process: one that sleeps, and one that faults and switches now and then and so keeps its events. Its
cost is the tenth percentile of short batches. A figure is the median of 9 runs, each set against
the runs alone before and after it. The profiler takes two seconds to make way for a bystander that
switches often, so that loop runs for 2.5 s first.
"""

import contextlib
import os
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.figures import Figure
from ebpfprof.capture.process.procfs import cpu_nanoseconds
from tests import profiling
from tests.integration.heap import programs

TITLE = "Faults, forks and bystanders"
_RUNS = 5
_SECONDS = 6
_BYSTANDER_PAIRS = 9
_LOOPS = {
    "faults": "page faults",
    "forks": "forks",
    "commands": "commands",
    "switches": "context switches",
    "shell": "commands in bash",
}
_SHELL_LOOP = Path(__file__).with_name("shell_loop.sh")
_STIRRING = """
import mmap, time
while True:
    for _ in range(20):
        sum(range(2000))
        time.sleep(0.001)
    mmap.mmap(-1, 4096)[0] = 1
"""


class Run(NamedTuple):
    added: float
    shown: float
    noise: float
    collector: float
    """Its own CPU time, over the loop's."""


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "chores"
    subprocess.run(["gcc", "-O2", Path(__file__).with_name("chores.c"), "-o", program], check=True)
    for chore, what in _LOOPS.items():
        runs = [_side_by_side(folder, program, chore) for _ in range(_RUNS)]
        run = Run(*map(statistics.median, zip(*runs, strict=True)))
        yield Figure(
            f"Added CPU, a loop of {what}",
            f"{run.added:+.1%}; shown as {run.shown:.1%}",
            f"bare against bare {run.noise:+.1%}",
            "at most 4%, shown within 1 point",
            run.added <= 0.04 and abs(run.added - run.shown) <= 0.01,
        )
        if chore == "shell":
            yield Figure(
                "The collector's own CPU, of that loop's", f"{run.collector:.0%}", "", "", None
            )
    yield from _bystander(folder, program, "sleeps", ["sleep", "3600"])
    yield from _bystander(folder, program, "faults", [sys.executable, "-c", _STIRRING])


def _pinned(program: Path, chore: str, seconds: float) -> list[object]:
    words = ["bash", _SHELL_LOOP] if chore == "shell" else [program, chore]
    return ["taskset", "-c", max(os.sched_getaffinity(0)), *words, seconds]


def _attached(folder: Path, pid: int) -> contextlib.AbstractContextManager[profiling.Profile]:
    return profiling.attached(folder / "run", pid, flags=["--force", "--no-web"])


def _side_by_side(folder: Path, program: Path, chore: str) -> Run:
    command = _pinned(program, chore, _SECONDS)
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(programs.waiting(command)) for _ in range(3)]
        with _attached(folder, copies[0].pid) as profile:
            before = cpu_nanoseconds(profile.process.pid)
            for copy in copies:
                programs.go(copy)
            ours, bare, again = (float(copy.stdout.readline().split()[0]) for copy in copies)
            collector = (cpu_nanoseconds(profile.process.pid) - before) / 1e9
            profile.process.wait()
    report = profile.report
    added = 2 * ours / (bare + again) - 1
    return Run(added, report["overhead"], again / bare - 1, collector / report["cpu"]["seconds"])


def _bystander(folder: Path, program: Path, doing: str, command: list[str]) -> Iterator[Figure]:
    chores = ("switches", "faults", "forks")

    def costs() -> list[float]:
        commands = ([str(word) for word in _pinned(program, chore, 0.5)] for chore in chores)
        return [
            float(subprocess.check_output(words, input=b"\n").split()[-1]) for words in commands
        ]

    with profiling.started(command) as target:
        ratios = []
        for _ in range(_BYSTANDER_PAIRS):
            before = costs()
            with _attached(folder, target.pid):
                warm_up = [str(word) for word in _pinned(program, "switches", 2.5)]
                subprocess.run(warm_up, input=b"\n", stdout=subprocess.DEVNULL, check=True)
                beside = costs()
            ratios.append(2 * np.array(beside) / np.add(before, costs()))
    for chore, each in zip(chores, np.transpose(ratios) - 1, strict=True):
        low, added, high = np.percentile(each, [25, 50, 75])
        what = f"A bystander's {_LOOPS[chore]}, while the target {doing}"
        quartiles = f"quartiles {low:+.1%} and {high:+.1%}"
        yield Figure(what, f"{added:+.1%}", quartiles, "at most 2% more", bool(added <= 0.02))
