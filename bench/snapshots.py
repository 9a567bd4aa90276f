"""A snapshot's cost is the worker's CPU time, and the growth of its peak resident memory, divided
by the target's RSS. It is the median of three snapshots, after one that has read the binaries,
or one alone above 2 GB. The
C program is a hash table with two small blocks and one value for each entry. The Python and Java
programs keep objects with a string and a list each. `jcmd GC.class_histogram` stops the JVM, and
its figure is the JVM's CPU time.

Slowdown: two copies of a program take load in turn, for half a second, 20 times, and the figure is
the median ratio of their work. One gets snapshots without pause, which is twice what `leaks` takes
at most, or runs under the peer.
"""

import contextlib
import statistics
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from bench.figures import Figure, alternate, median_ratio
from ebpfprof.capture.process import procfs, snapshots
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.session.inspection import described_binaries
from ebpfprof.common.snapshots import Snapshot
from ebpfprof.common.text import size
from ebpfprof.worker.jobs.snapshot import Taken
from tests.integration.snapshots.taking import ready

TITLE = "Snapshots"
_SECONDS_PER_GB, _MEMORY_SHARE, _SLOWDOWN = 2, 0.1, 0.03
_ROUNDS = 20
_LARGE = 2 * 10**9
_PYTHON = """
import random, sys, time
class Session:
    def __init__(self, n): self.name, self.items = f"session {n}" * 8, [n]
SESSIONS = [Session(n) for n in range(int(sys.argv[1]) * 2900)]
print(flush=True)
for _ in sys.stdin:
    done, end = 0, time.monotonic() + 0.5
    while time.monotonic() < end:
        SESSIONS[random.randrange(len(SESSIONS))] = Session(done := done + 1)
    print(done, flush=True)
"""
_JAVA = """
public class Sessions {
    record Session(String name, java.util.List<Integer> items) {}
    static final java.util.List<Session> ALL = new java.util.ArrayList<>();
    public static void main(String[] arguments) throws Exception {
        for (int n = 0; n < Integer.parseInt(arguments[0]) * 4500; n++)
            ALL.add(new Session(("session " + n).repeat(8), java.util.List.of(n)));
        System.gc();
        System.out.println();
        System.in.read();
    }
}
"""


def measure(folder: Path) -> Iterator[Figure]:
    program = folder / "sessions"
    subprocess.run(
        ["gcc", "-O2", Path(__file__).with_name("sessions.c"), "-o", program], check=True
    )
    (folder / "Sessions.java").write_text(_JAVA)
    subprocess.run(["javac", folder / "Sessions.java"], check=True)
    python = ["/usr/bin/python3", "-c", _PYTHON]
    for megabytes in (100, 10_000):
        for value in (150, 4000):
            yield from _cost(f"C, values of {size(value)}", [program, megabytes, value])
    for megabytes in (100, 1000):
        yield from _cost("Python", [*python, megabytes])
        yield from _cost("Java", ["java", "-cp", folder, "Sessions", megabytes], _histogram)

    heaptrack = ["env", f"DUMP_HEAPTRACK_OUTPUT={folder}/track", f"LD_PRELOAD={_heaptrack()}"]
    yield _slowdown("C", [program, 100, 150], "heaptrack", [*heaptrack, program, 100, 150])
    (script := folder / "sessions.py").write_text(_PYTHON)
    memray = [sys.executable, "-m", "memray", "run", "-qo", folder / "memray.bin", script, 100]
    yield _slowdown("Python", [sys.executable, script, 100], "memray", memray)


@contextlib.contextmanager
def _snapshots_of(pid: int) -> Iterator[tuple[Callable[[], Snapshot], int]]:
    """A function that takes one, and the worker's PID."""
    with snapshots.snapshot_worker() as worker:
        binaries = described_binaries(pid, pid, Binaries(), worker)

        def take() -> Snapshot:
            with snapshots.snapshot_job(pid, pid, pid, binaries) as (job, files):
                taken = worker.call(job, files)
            assert isinstance(taken, Taken), taken
            return taken.snapshot

        with snapshots.snapshot_job(pid, pid, 0, {}) as (job, files):
            worker.call(job, files)  # Without binaries it finds no heap, but it starts the worker.
        assert worker.pid
        yield take, worker.pid


def _cost(
    name: str, command: Sequence[object], peer: Callable[[int], str] = lambda _: ""
) -> Iterator[Figure]:
    with ready(command) as target, _snapshots_of(target.pid) as (take, worker):
        Path(f"/proc/{worker}/clear_refs").write_text("5")
        before = _peak(worker)
        taken = [take()]
        if taken[0].rss_bytes < _LARGE:
            taken = [take() for _ in range(3)]
        rss, objects = taken[0].rss_bytes, sum(each.allocated_objects for each in taken[0].heaps)
        cpu = statistics.median(each.cpu_ns for each in taken) / rss
        share, what = (_peak(worker) - before) / rss, f"{name}, {size(rss)} in {objects:,} objects"
        wanted = f"at most {_SECONDS_PER_GB} s and {_MEMORY_SHARE:.0%}"
        met = cpu <= _SECONDS_PER_GB and share <= _MEMORY_SHARE
        ours = f"{cpu:.1f} s for each GB; memory {share:.0%}"
        yield Figure(f"Snapshot: {what}", ours, peer(target.pid), wanted, met)


def _peak(pid: int) -> int:
    return int(procfs.status(pid)["VmHWM"][0]) * 1024


def _histogram(pid: int) -> str:
    before = procfs.cpu_nanoseconds(pid)
    subprocess.run(["jcmd", str(pid), "GC.class_histogram"], check=True, capture_output=True)
    cpu = (procfs.cpu_nanoseconds(pid) - before) / (procfs.resident_bytes(pid) or 1)
    return f"jcmd {cpu:.1f} s for each GB, with the JVM stopped"


def _heaptrack() -> Path:
    return next(Path("/usr/lib").glob("**/heaptrack/libheaptrack_preload.so"))


def _slowdown(name: str, command: Sequence[object], peer: str, under: Sequence[object]) -> Figure:
    def work(process: Any) -> float:
        print(file=process.stdin, flush=True)
        return float(process.stdout.readline())

    def watched(process: Any, take: Callable[[], Snapshot]) -> float:
        done: list[float] = []
        load = threading.Thread(target=lambda: done.append(work(process)))
        load.start()
        while load.is_alive():
            take()
        return done[0]

    with (
        ready(command) as bare,
        ready(command) as ours,
        ready(under) as theirs,
        _snapshots_of(ours.pid) as (take, _),
    ):
        sides = {"ours": partial(watched, ours, take), "theirs": partial(work, theirs)}
        rounds = alternate(_ROUNDS, bare=partial(work, bare), **sides)
    slower, other = (median_ratio(rounds["bare"], rounds[side]) - 1 for side in sides)
    what, wanted = f"Slowdown of {name} during snapshots", f"at most {_SLOWDOWN:.0%}"
    return Figure(what, f"{slower:+.1%}", f"{peer} {other:+.0%}", wanted, slower <= _SLOWDOWN)
