"""The heap's test programs, built for each allocator and run under the profiler."""

import contextlib
import json
import os
import subprocess
import tempfile
from collections import defaultdict
from pathlib import Path

from tests import needs, profiling

FLAGS = ("-g", "-fno-builtin", "-fno-optimize-sibling-calls", "-pthread", "-Wl,--no-as-needed")
LIBRARIES = {
    "glibc": ("-DWITH_PVALLOC",),
    "musl": (),
    "jemalloc": ("-ljemalloc",),
    "tcmalloc": ("-DWITH_PVALLOC", "-ltcmalloc_minimal"),
    "mimalloc": ("-DWITH_PVALLOC", "-lmimalloc"),
}
QUIET = ("--no-web", "--no-gc", "--hz", "19")
EXACT = (*QUIET, "--heap", "exact")
UNBUDGETED = (*QUIET, "--max-overhead", "off")
FIXED_INTERVAL = """
from ebpfprof.capture.collectors.heap.collector import HeapCollector as Heap
loaded = Heap.loaded
Heap.loaded = lambda self, bpf: (loaded(self, bpf), self._maps.processes["interval"].fill({}))
Heap._set_interval = lambda *_: None
"""
SLOW_LOOP = """
import time
from ebpfprof.capture.session.loop import Loop
run = Loop.run
Loop.run = lambda self, d, announce, r: run(self, d, lambda: (announce(), time.sleep(0.3)), r)
"""
PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
FIGURES = ("alloc_calls", "alloc_bytes", "free_calls", "free_bytes")


def built(build, source, allocator="glibc", *flags):
    compiler = "musl-gcc" if allocator == "musl" else None
    return build(source, *FLAGS, *LIBRARIES[allocator], *flags, compiler=compiler)


@contextlib.contextmanager
def waiting(command):
    """A program that has said that it is ready."""
    with profiling.started(command, **PIPES) as process:
        assert process.stdout.readline() == "ready\n"
        yield process


def patched(folder, code):
    """An environment in which the profiler first runs some code, to bring about a rare state."""
    (folder / "sitecustomize.py").write_text(code)
    return {"PYTHONPATH": f"{folder}:{needs.REPOSITORY}", "PYTHONDONTWRITEBYTECODE": "1"}


def go(process):
    process.stdin.write("\n")
    process.stdin.flush()


def read_ledger(process):
    return parse_ledger(process.stdout)


def parse_ledger(output):
    """By function: allocations, their bytes, frees of them, and their bytes."""
    ledger = {}
    while (line := output.readline()) != "done\n":
        assert line, "the program ended early"
        function, *figures = line.split()
        ledger[function] = tuple(map(int, figures))
    return ledger


def profiled(folder, command, flags=EXACT, env=None):
    """The profile and the program's own ledger."""
    with waiting(command) as process:
        path = folder / "heap.ebpfprof"
        with profiling.attached(path, process.pid, flags=flags, env=env) as profile:
            go(process)
            ledger = read_ledger(process)
        assert process.poll() is None
    return profile, ledger


def table(profile, name, *flags):
    """Also gives the profile its report, which comes with the table."""
    output = profiling.ebpfprof("report", profile.path, "--json", "--table", name, *flags)
    profile.report = json.loads(output.stdout)
    return profile.report[name]


def measured(profile):
    """As the ledger has it."""
    sums = defaultdict(lambda: (0, 0, 0, 0))
    profile.callers = table(profile, "callers")
    for row in profile.callers:
        assert all(value >= 0 for value in row.values() if isinstance(value, int)), row
        function = row["caller"].split()[0]
        sums[function] = tuple(a + row[key] for a, key in zip(sums[function], FIGURES, strict=True))
    return sums


def assert_exact(profile, ledger):
    found = measured(profile)
    assert ledger and {function: found[function] for function in ledger} == ledger, (found, ledger)
    return found


def verdicts(report):
    return {leak["function"]: leak["verdict"] for leak in reversed(report["leaks"])}


def growing(report):
    return {leak["function"] for leak in report["leaks"] if leak["verdict"] == "growing"}


@contextlib.contextmanager
def memleak(pid):
    """bcc's, once it has printed its first table. It compiles against any recent headers."""
    headers = max(Path("/usr/src").glob("linux-headers-*-common"), default=None)
    headers = headers or needs.lacking("linux-headers-amd64")
    built_for = next(headers.parent.glob(headers.name.replace("common", "amd64")))
    with tempfile.TemporaryDirectory() as source:
        # Debian splits the headers in two, and bcc wants one tree.
        for part in (headers, built_for):
            subprocess.run(["cp", "-rsfn", *part.glob("[ai][rn]c*"), source], check=True)
        env = os.environ | {"BCC_KERNEL_SOURCE": source, "PYTHONUNBUFFERED": "1"}
        command = [needs.tool("memleak-bpfcc"), "-p", pid, 1]
        with profiling.started(command, stdout=subprocess.PIPE, env=env) as process:
            assert any("outstanding" in line for line in iter(process.stdout.readline, ""))
            yield process
