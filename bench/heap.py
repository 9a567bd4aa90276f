"""Throughput: three copies of the program run side by side, two bare and one under `ebpfprof
attach` with default flags. They take load in turn, for up to 1 s, in an order that turns round. The
figure is the median ratio of 20 rounds, and the second bare copy is the control; beside it stands
the overhead that the report shows. Redis gets SETs from redis-benchmark (16 connections, pipelines
of 8). HAProxy answers wrk itself, with its pools off so that it calls malloc. Latency is the median
over those rounds of the load generator's own 99th percentile.

Cost per call: a loop of `malloc(64)` and `free` on glibc, by its own clock. For calls that are not
sampled the interval is held at 4 GiB, and the same programs are told, in 60 alternating turns, to
return at once. Exact mode and its peers are the best of five runs. Memory is the profiler's own
figure, summed PSS plus BPF maps, after a program has allocated a million blocks under `--heap
exact`.
"""

import contextlib
import re
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from signal import SIGUSR1, SIGUSR2
from typing import Any

from bench.figures import Figure, alternate, median_ratio
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.heap import programs, servers

TITLE = "The native heap"

_ROUNDS = 20
_SECONDS = 0.4
_NEVER_SAMPLE_OR_IDLE = """
import signal
from ebpfprof.capture.collectors.heap.collector import HeapCollector as Heap
options, was_loaded = Heap.load_options, Heap.loaded
def load_options(self):
    found = options(self)
    found.settings["may_idle"] = True
    return found
def loaded_to_idle(self, bpf):
    was_loaded(self, bpf)
    idle = bpf.maps["heap_control"].view()["idle"]
    signal.signal(signal.SIGUSR1, lambda *_: idle.fill(1))
    signal.signal(signal.SIGUSR2, lambda *_: idle.fill(0))
Heap.load_options, Heap.loaded = load_options, loaded_to_idle
""" + programs.FIXED_INTERVAL.format(1 << 32)


def measure(folder: Path) -> Iterator[Figure]:
    for part in (unsampled_call, exact_call, memory, loop_throughput):
        yield from part(folder)
    for name in ("redis", "haproxy"):
        yield from server(folder, name)


def unsampled_call(folder: Path) -> Iterator[Figure]:
    env = programs.patched(folder, _NEVER_SAMPLE_OR_IDLE)
    with programs.waiting([_compiled(folder, "heap_loop.c")]) as loop:
        bare = _pair_ns(loop, 0.2)
        with profiling.attached(folder / "r", loop.pid, flags=programs.UNBUDGETED, env=env) as ours:

            def after(number: int) -> float:
                ours.process.send_signal(number)
                time.sleep(0.02)
                return _pair_ns(loop, 0.03)

            times = alternate(60, empty=lambda: after(SIGUSR1), real=lambda: after(SIGUSR2))
    ratio = median_ratio(times["real"], times["empty"])
    yield Figure(
        "A malloc and free that are not sampled",
        f"{statistics.median(times['real']):,.0f} ns, {ratio:.2f} times the empty programs",
        f"empty programs {statistics.median(times['empty']):,.0f} ns; bare {bare:.0f} ns",
        "at most 1.3 times",
        ratio <= 1.3,
    )


def exact_call(folder: Path) -> Iterator[Figure]:
    loop = _compiled(folder, "heap_loop.c")

    def best(tool: Callable[[int], Any], command: tuple[object, ...] = ()) -> float:
        with profiling.started([*command, loop], **programs.PIPES) as process:
            next(line for line in process.stdout if line == "ready\n")
            with tool(process.pid):
                _pair_ns(process, 1.5)
                return min(_pair_ns(process, 0.2) for _ in range(5))

    exact = best(lambda pid: profiling.attached(folder / "exact", pid, flags=programs.EXACT))
    heaptrack = best(contextlib.nullcontext, (needs.tool("heaptrack"), "-o", folder / "heaptrack"))
    try:
        memleak = best(programs.memleak)
    except AssertionError:
        peer = f"memleak could not attach; heaptrack, preloaded, {heaptrack:,.0f} ns"
        yield Figure("A malloc and free, `--heap exact`", f"{exact:,.0f} ns", peer, "", None)
        return
    yield Figure(
        "A malloc and free, `--heap exact`",
        f"{exact:,.0f} ns, {memleak / exact:.1f} times cheaper than memleak",
        f"memleak {memleak:,.0f} ns; heaptrack, preloaded, {heaptrack:,.0f} ns",
        "at least 2.5 times cheaper",
        memleak >= 2.5 * exact,
    )


def memory(folder: Path) -> Iterator[Figure]:
    with (
        programs.waiting([_compiled(folder, "heap_ledger.c"), 10**6, "keep"]) as process,
        profiling.attached(folder / "million", process.pid, flags=["--heap", "exact"]) as profile,
    ):
        programs.go(process)
        programs.read_ledger(process)
        time.sleep(6)  # until the profiler has measured itself again
    assert profile.report["heap"]["live"] == 10**6
    size = profile.report["profiler"]["profiler_memory_bytes"] / 1e6
    yield Figure(
        "Memory, a million live blocks", f"{size:.0f} MB", "", "at most 250 MB", size <= 250
    )


def loop_throughput(folder: Path) -> Iterator[Figure]:
    loop = _compiled(folder, "heap_loop.c")
    with contextlib.ExitStack() as stack:
        copies = [stack.enter_context(programs.waiting([loop])) for _ in range(3)]
        profile = stack.enter_context(profiling.attached(folder / "loop", copies[2].pid, flags=()))
        bare, control, ours = (lambda p=p: 1 / _pair_ns(p, _SECONDS) for p in copies)
        _pair_ns(copies[2], 2)
        rates = alternate(_ROUNDS, bare=bare, control=control, ours=ours)
    yield _loss("a tight malloc loop", rates, profile.path)


def server(folder: Path, name: str) -> Iterator[Figure]:
    with contextlib.ExitStack() as stack:
        ports, latencies = {}, dict[str, list[float]]()
        sides = {"bare": None, "control": None, "ours": []}
        for side, flags in sides.items():
            pid, ports[side] = stack.enter_context(servers.serving(name, folder))
            if flags is not None:
                stack.enter_context(profiling.attached(folder / (name + side), pid, flags=flags))
            _load(name, ports[side])

        def rate(side: str) -> float:
            per_second, latency = _load(name, ports[side])
            latencies.setdefault(side, []).append(latency)
            return per_second

        rates = alternate(_ROUNDS, **{side: lambda side=side: rate(side) for side in ports})
    yield _loss(name, rates, folder / f"{name}ours")
    p99 = {side: statistics.median(values) for side, values in latencies.items()}
    peer = f"bare {p99['bare']:.2f} ms; control {p99['control']:.2f} ms"
    met = p99["ours"] <= p99["bare"] + 5
    yield Figure(f"p99 latency, {name}", f"{p99['ours']:.2f} ms", peer, "at most 5 ms more", met)


def _loss(what: str, rates: dict[str, list[float]], recording: Path) -> Figure:
    ours, control = (median_ratio(rates[side], rates["bare"]) - 1 for side in ("ours", "control"))
    peer = f"bare against bare {control:+.1%}"
    figure = f"{ours:+.1%}; shown as {profiling.Profile(recording).report['overhead']:.1%}"
    return Figure(f"Throughput, {what}", figure, peer, "at most 5% less", ours >= -0.05)


def _load(name: str, port: int) -> tuple[float, float]:
    """Requests a second, and the 99th percentile in milliseconds."""
    if name == "redis":
        output = _output(*servers.redis_load(port, 200_000, "--csv"))
        figures = output.splitlines()[-1].replace('"', "").split(",")
        return float(figures[1]), float(figures[6])
    output = _output("wrk", "-t1", "-c16", "-d1s", "--latency", f"http://127.0.0.1:{port}/")
    [(value, unit)] = re.findall(r"99%\s+([\d.]+)(\w+)", output)
    [rate] = re.findall(r"Requests/sec:\s+([\d.]+)", output)
    return float(rate), float(value) * {"us": 1e-3, "ms": 1, "s": 1e3}[unit]


def _pair_ns(process: Any, seconds: float) -> float:
    print(seconds, file=process.stdin, flush=True)
    return float(process.stdout.readline())


def _compiled(folder: Path, source: str) -> Path:
    program = folder / Path(source).stem
    _output("gcc", "-O2", *programs.FLAGS, PROGRAMS / source, "-o", program)
    return program


def _output(*command: object) -> str:
    return subprocess.check_output([str(word) for word in command], text=True)
