"""Two equal copies of a service get the same work, turn and turn about, while `ebpfprof attach`
watches one with default flags. The added CPU is the ratio of their CPU clocks. Then the copies
swap parts; a figure is the mean of such a pair, and the median of five pairs of 12 s runs. The
echo server makes 500 allocations for each of 900 requests a second. A light worker uses about 1% of
a core, and differs from its twin by up to 5% by chance, so six are measured at once, each under a
profiler of its own. Redis gets SETs from redis-benchmark, and HAProxy, with its pools off, requests
from ab.
"""

import contextlib
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from bench.figures import Figure
from ebpfprof.capture.process.procfs import cpu_nanoseconds
from tests import profiling
from tests.integration.heap import servers
from tests.ports import free_port, wait_until_listening

TITLE = "Overhead under default flags"
_PAIRS = int(os.environ.get("EBPFPROF_BENCH_PAIRS", "5"))
_SECONDS = 12
_LONE_WORKERS = 6
_FLAGS = ["--force", "--no-web"]

Twins = tuple[list[int], list[int]]


class Run(NamedTuple):
    added: float
    shown: float


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "echo"
    source = Path(__file__).with_name("echo.c")
    subprocess.run(["gcc", "-O2", "-g", "-w", source, "-o", program], check=True)
    yield from echo(folder, program)
    for count in (1, 20):
        yield light_workers(folder, program, count)
    for name in ("redis", "haproxy"):
        yield server(folder, name)


def echo(folder: Path, program: Path) -> Iterator[Figure]:
    ports, tails = [free_port(), free_port()], []

    def work(profiled: int) -> None:
        output = _output(program, "ask", 900 * _SECONDS, *ports)
        took = np.array(output.split(), np.int64).reshape(-1, 2)[:, [profiled, 1 - profiled]]
        tails.append(np.percentile(took / 1000, [99, 99.9], axis=0))

    with contextlib.ExitStack() as stack:
        pair = [stack.enter_context(profiling.started([program, "serve", port])) for port in ports]
        for process, port in zip(pair, ports, strict=True):
            wait_until_listening(process, port)
        yield _compare(folder, "an echo server", ([pair[0].pid], [pair[1].pid]), work)
    p99, p999 = np.array(tails).transpose(1, 2, 0)
    rise, bare = np.median(p99[0] / p99[1]) - 1, f"bare {np.median(p99[1]):.0f} µs"
    yield Figure("Its p99", f"{rise:+.1%}", bare, "at most 10% more", bool(rise <= 0.1))
    rise, bare = np.median(p999[0] - p999[1]), f"bare {np.median(p999[1]):.0f} µs"
    yield Figure("Its p99.9", f"{rise:+.0f} µs", bare, "at most 300 µs more", bool(rise <= 300))


def light_workers(folder: Path, program: Path, together: int) -> Figure:
    count = max(together, _LONE_WORKERS)
    with contextlib.ExitStack() as stack:
        pids = []
        for _ in range(2 * count):
            pids.append(stack.enter_context(profiling.started([program, "work"])).pid)
            time.sleep(0.05 / (2 * count))
        what = "a light worker" if together == 1 else f"{count} light workers"
        twins = pids[::2], pids[1::2]
        return _compare(folder, what, twins, lambda _: time.sleep(_SECONDS), apart=together == 1)


def server(folder: Path, name: str) -> Figure:
    def work(_: int) -> None:
        end = time.monotonic() + _SECONDS
        while time.monotonic() < end:
            for port in (first[1], second[1], second[1], first[1]):
                if name == "redis":
                    _output(*servers.redis_load(port, 50_000, "-q"))
                else:
                    _output("ab", "-q", "-k", "-c16", "-n10000", f"http://127.0.0.1:{port}/")

    with servers.serving(name, folder) as first, servers.serving(name, folder) as second:
        return _compare(folder, name, ([first[0]], [second[0]]), work)


def _compare(
    folder: Path, what: str, twins: Twins, work: Callable[[int], None], apart: bool = False
) -> Figure:
    """`apart` gives each process a profiler of its own."""

    def clocks() -> np.ndarray:
        return np.array([sum(map(cpu_nanoseconds, pids)) for pids in twins])

    def run(profiled: int) -> Run:
        groups = [[pid] for pid in twins[profiled]] if apart else [twins[profiled]]
        with contextlib.ExitStack() as stack:
            profiles = [
                stack.enter_context(profiling.attached(folder / f"{n}", *pids, flags=_FLAGS))
                for n, pids in enumerate(groups)
            ]
            before = clocks()
            work(profiled)
            used = clocks() - before
        shown = statistics.mean(profile.report["overhead"] for profile in profiles)
        return Run(used[profiled] / used[1 - profiled] - 1, shown)

    pairs = [Run(*np.mean([run(0), run(1)], axis=0)) for _ in range(_PAIRS)]
    added, shown = map(statistics.median, zip(*pairs, strict=True))
    spread = f"pairs from {min(pairs).added:+.1%} to {max(pairs).added:+.1%}"
    met = bool(added <= 0.04 and abs(added - shown) <= 0.01)
    target = "at most 4%, shown within 1 point"
    return Figure(f"Added CPU, {what}", f"{added:+.1%}; shown as {shown:.1%}", spread, target, met)


def _output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)
