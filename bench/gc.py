"""Each program does little but build small trees, for about a second. Its slowdown is the median of
20 alternating pairs of runs, alone and under `ebpfprof run` with default flags, so CPU samples and
the native heap's probes are part of it. The time is the program's own, from exec to exit. Coverage
is the median share of the time in which collections were watched. GC_WORKLOADS picks some by the
start of their names, with commas between, and GC_PAIRS changes the number of pairs.

bcc's ugc works on the builds that have USDT markers. It attaches to a running process, so that
waits for it, and the pairs, five of them, time only what follows. It takes no stacks.
"""

import os
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.figures import Figure, alternate, median_ratio
from bench.gc_workloads import WORKLOADS, Command, Workload
from ebpfprof.analysis.pauses import summaries
from ebpfprof.recording.reader import Recording
from tests import bcc, profiling

TITLE = "Garbage collection"
_PAIRS = int(os.environ.get("GC_PAIRS", "20"))
_UGC_PAIRS = 5
_WAIT = {"python": "print(flush=True);input()\n", "ruby": "puts;$stdout.flush;$stdin.gets\n"}


def measure(folder: Path) -> Iterator[Figure]:
    wanted = tuple(os.environ.get("GC_WORKLOADS", "").split(","))
    for workload in WORKLOADS:
        if workload.title.startswith(wanted):
            yield _slowdown(workload, folder)


def _slowdown(workload: Workload, folder: Path) -> Figure:
    command, coverages = workload.prepare(folder), []

    def alone() -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.perf_counter() - start

    def profiled() -> float:
        profiling.ebpfprof("run", "--force", "-o", folder / "gc.prof", "--", *command)
        with Recording.open(folder / "gc.prof") as recording:
            summary = summaries(recording)[0]
            coverages.append(summary.coverage)
            process = recording.processes[summary.process]
            return ((process.end_ns or recording.duration_ns) - process.start_ns) / 1e9

    times = alternate(_PAIRS, alone=alone, profiled=profiled)
    slowdown = median_ratio(times["profiled"], times["alone"]) - 1
    ours = f"{slowdown:+.1%}, coverage {statistics.median(coverages):.0%}"
    peer = ""
    if language := workload.ugc_language:
        times = alternate(
            _UGC_PAIRS,
            alone=lambda: _after_waiting(command, language, traced=False),
            traced=lambda: _after_waiting(command, language, traced=True),
        )
        peer = f"ugc {median_ratio(times['traced'], times['alone']) - 1:+.1%}"
    return Figure(f"{workload.title}, slowdown", ours, peer, "5%", slowdown <= 0.05)


def _after_waiting(command: Command, language: str, traced: bool) -> float:
    waiting = [*command[:-1], f"{_WAIT[language]}{command[-1]}"]
    with profiling.started(waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:

        def finish() -> float:
            start = time.perf_counter()
            target.communicate("\n")
            return time.perf_counter() - start

        target.stdout.readline()
        if not traced:
            return finish()
        # It prints only the pauses over a second, so that its output costs nothing.
        with bcc.started("ugc", "-l", language, "-M", 1000, target.pid) as tool:
            assert "Tracing" in tool.stdout.readline()
            return finish()
