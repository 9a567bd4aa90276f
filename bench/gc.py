"""The program does nothing but build small trees, in each language. Two copies share one CPU and
take turns at the same work, for about 6 ms, in an order that turns round; 30 turns of each make
a pair. One is under `ebpfprof attach` with default flags, so CPU samples and the native heap's
probes are part of the figure. The slowdown is the median ratio of 20 pairs. Two copies of a runtime
can differ by a tenth or more on their own, so it is divided by the median of 20 pairs without the
profiler, half before and half after. The control is how far those halves differ. Coverage is the
share of the time in which collections were watched, the other copy's turns included. GC_WORKLOADS
picks some by the start of their names, with commas between, and GC_PAIRS changes the 20.

bcc's ugc needs USDT markers, which three of these builds have. It is attached last, and prints only
pauses over a second. It takes no stacks and sees no allocation.
"""

import os
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from bench.figures import Figure, alternate
from bench.gc_workloads import WORKLOADS, Workload
from tests import bcc, profiling

TITLE = "Garbage collection"
_PAIRS = int(os.environ.get("GC_PAIRS", "20"))
_TURNS = 30
_TURN_SECONDS = 0.006
_WARM_UP_SECONDS = 0.15
_SETTLING_PAIRS = 5


def measure(folder: Path) -> Iterator[Figure]:
    wanted = tuple(os.environ.get("GC_WORKLOADS", "").split(","))
    for workload in WORKLOADS:
        if workload.title.startswith(wanted):
            (own := folder / workload.title.replace(" ", "-")).mkdir()
            yield _slowdown(workload, own)


def _slowdown(workload: Workload, folder: Path) -> Figure:
    command = ["taskset", "-c", max(os.sched_getaffinity(0)), *workload.prepare(folder)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started(command, **pipes) as bare, profiling.started(command, **pipes) as target:
        trees = min(map(_warm_up, (bare, target)))
        ratios = partial(_ratios, partial(_turn, target, trees), partial(_turn, bare, trees))
        before = ratios(_PAIRS // 2)
        with profiling.attached(folder / "gc.prof", target.pid, flags=()) as profile:
            ratios(_SETTLING_PAIRS)
            profiled = ratios(_PAIRS)
        after = ratios(_PAIRS // 2)
        alone, peer = median(before + after), f"control {median(after) / median(before) - 1:+.1%}"
        if language := workload.ugc_language:
            with bcc.started("ugc", "-l", language, "-M", 1000, target.pid) as ugc:
                assert "Tracing" in ugc.stdout.readline()
                peer = f"ugc {median(ratios(_PAIRS)) / alone - 1:+.1%}; {peer}"
    young, slowdown = profile.report["gc"][0], median(profiled) / alone - 1
    assert young["count"], "no collection was seen"
    figure = f"{slowdown:+.1%}, coverage {young['coverage']:.0%}"
    return Figure(f"Slowdown, {workload.title}", figure, peer, "at most 5%", slowdown <= 0.05)


def _ratios(target: Callable[[], float], bare: Callable[[], float], pairs: int) -> list[float]:
    turns = alternate(pairs * _TURNS, target=target, bare=bare)
    spans = [slice(start, start + _TURNS) for start in range(0, pairs * _TURNS, _TURNS)]
    return [sum(turns["target"][span]) / sum(turns["bare"][span]) for span in spans]


def _warm_up(copy: Any) -> int:
    """How many trees make a turn."""
    trees = 128
    _turn(copy, trees)
    while (seconds := _turn(copy, trees)) < _WARM_UP_SECONDS:
        trees *= 2
    return round(trees * _TURN_SECONDS / seconds)


def _turn(copy: Any, trees: int) -> float:
    start = time.perf_counter()
    print(trees, file=copy.stdin, flush=True)
    assert copy.stdout.readline() == "\n"
    return time.perf_counter() - start
