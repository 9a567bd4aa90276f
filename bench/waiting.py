"""Two threads on one CPU pass a byte through pipes as fast as they can, or one takes and releases a
mutex. The program's own CPU time for each round is set against a bare run; each slowdown is the
median of 5 alternating pairs of 2 s, with `--heap off --no-gc`. bcc's offcputime watches that
process alone.

These loops change speed by a third with whatever else the host runs, the profiler's own processes
included. So the slowdown is also taken side by side: three copies share one CPU for 4 s, two bare
and one watched, and the figure is the median of 5 such runs.
"""

import contextlib
import json
import os
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from bench.figures import Figure, alternate, median_ratio
from tests import bcc, needs, profiling
from tests.integration.heap import programs
from tests.integration.waiting.scenes import PIPES

TITLE = "Waiting"
_PAIRS = 5
_SECONDS = 2
_SIDES = ("ours", "bare", "again")
_SCENES = {"rounds": ("ping", "pong"), "locks": ("hammer",)}

Watcher = Callable[[int], contextlib.AbstractContextManager[object]]


def measure(folder: Path) -> Iterator[Figure]:
    program, source = folder / "waits", needs.REPOSITORY / "tests/programs/waits.c"
    subprocess.run(["gcc", "-O2", "-pthread", source, "-o", program], check=True)

    def each(unit: str, watcher: Watcher = contextlib.nullcontext) -> float:
        with profiling.started([program, _SECONDS, *_SCENES[unit]], **PIPES) as target:
            target.stdout.readline()
            with watcher(target.pid):
                return _round_ns(target.communicate("\n")[0], unit)

    def ours(*flags: str) -> Watcher:
        @contextlib.contextmanager
        def watch(pid: int) -> Iterator[None]:
            common = ("--force", "--no-web", "--heap", "off", "--no-gc")
            with profiling.attached(folder / "out", pid, flags=(*common, *flags)) as profile:
                yield
                profile.process.wait()

        return watch

    for what, unit, flag in (
        ("a loop of context switches", "rounds", "--off-cpu"),
        ("a loop of locks", "locks", "--locks"),
    ):
        alone = partial(each, unit)
        times = alternate(_PAIRS, ours=partial(each, unit, ours(flag)), bare=alone, again=alone)
        yield _slowdown(f"Slowdown of {what} under `{flag}`", times, folder / "out")
        runs = [_side_by_side(program, unit, ours(flag)) for _ in range(_PAIRS)]
        together = {side: [run[side] for run in runs] for side in _SIDES}
        yield _slowdown("The same, side by side", together, folder / "out")
        bare = min(times["bare"])
        unlimited = each(unit, ours(flag, "--max-overhead", "off")) - bare
        peer = _offcputime(partial(each, unit), bare) if unit == "rounds" else ""
        title = f"Added to one of its rounds of {bare:,.0f} ns, with `--max-overhead off`"
        yield Figure(title, f"{unlimited:,.0f} ns", peer, "", None)


def _side_by_side(program: Path, unit: str, watcher: Watcher) -> dict[str, float]:
    command = ["taskset", "-c", min(os.sched_getaffinity(0)), program, 2 * _SECONDS, *_SCENES[unit]]
    with contextlib.ExitStack() as stack:
        copies = {side: stack.enter_context(programs.waiting(command)) for side in _SIDES}
        with watcher(copies["ours"].pid):
            for copy in copies.values():
                programs.go(copy)
            return {side: _round_ns(copy.stdout.read(), unit) for side, copy in copies.items()}


def _round_ns(output: str, unit: str) -> float:
    figures = json.loads(output)
    return float(figures["cpu"] / figures[unit])


def _slowdown(title: str, times: dict[str, list[float]], recording: Path) -> Figure:
    slowdown, noise = (median_ratio(times[side], times["bare"]) - 1 for side in ("ours", "again"))
    figure = f"{slowdown:.1%}; shown as {profiling.Profile(recording).report['overhead']:.1%}"
    return Figure(title, figure, f"bare: {noise:.1%}", "at most 5%", slowdown <= 0.05)


def _offcputime(each: Callable[[Watcher], float], bare: float) -> str:
    @contextlib.contextmanager
    def watch(pid: int) -> Iterator[None]:
        with bcc.started("offcputime-bpfcc", "-p", pid) as tool:
            if not tool.stdout.readline().startswith("Tracing"):
                raise ChildProcessError
            yield

    try:
        return f"offcputime: {each(watch) - bare:,.0f} ns"
    except ChildProcessError:
        return "offcputime does not start on this kernel"
