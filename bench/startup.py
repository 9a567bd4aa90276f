"""`ebpfprof attach -d 1` with default flags, on a Python program that encodes and decodes JSON
without pause. The figure is the user and system time of all the profiler's processes, orphans
included, as the median of 15 alternating pairs. The peer is the previous release, built from this
repository's history. Both run on the same interpreter and libraries, with compiled bytecode. Each
has a cache folder of its own: warm from a run before, or emptied for every run.
"""

import contextlib
import ctypes
import functools
import os
import resource
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from bench.figures import Figure, alternate, median_ratio
from tests import needs, profiling

TITLE = "The cost of a short run"
RELEASE = "50672da"
_PAIRS, _TARGET = 15, 0.4
_PR_SET_CHILD_SUBREAPER = 36
_BUSY = """
import json
print(flush=True)
while True:
    json.loads(json.dumps({str(i): [i] * 5 for i in range(2000)}))
"""


def measure(folder: Path) -> Iterator[Figure]:
    folder.chmod(0o755)  # The worker reads the installation and the bytecode as `nobody`.
    trees = {"ours": needs.REPOSITORY, "release": _build_release(folder / "release")}
    for warm in (True, False):
        sides = {
            name: functools.partial(_cpu_seconds, tree, folder, folder / f"{name}-cache", warm)
            for name, tree in trees.items()
        }
        alternate(1, **sides)
        times = alternate(_PAIRS, **sides)
        ours, release = map(statistics.median, times.values())
        ratio = median_ratio(*times.values())
        yield Figure(
            f"CPU time of `attach -d 1`, {'warm' if warm else 'empty'} cache",
            f"{ours:.2f} s, {ratio:.2f} of the release",
            f"previous release {release:.2f} s",
            f"at most {_TARGET}" if warm else "",
            ratio <= _TARGET if warm else None,
        )


def _build_release(tree: Path) -> Path:
    tree.mkdir()
    archive = subprocess.check_output(["git", "archive", RELEASE], cwd=needs.REPOSITORY)
    subprocess.run(["tar", "x"], input=archive, cwd=tree, check=True)
    subprocess.run([sys.executable, "scripts/compile.py"], cwd=tree, check=True)
    return tree


def _cpu_seconds(tree: Path, folder: Path, cache: Path, warm: bool) -> float:
    if not warm:
        shutil.rmtree(cache, ignore_errors=True)
    environment = {
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(tree),
        "PYTHONPYCACHEPREFIX": str(folder / "bytecode"),
        "EBPFPROF_CACHE_DIR": str(cache),
    }
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        with profiling.started([sys.executable, "-c", _BUSY], stdout=subprocess.PIPE) as target:
            target.stdout.readline()
            command = [*profiling.EBPFPROF, "attach", "-d", "1", str(target.pid)]
            before = _waited_for()
            subprocess.run(command, env=environment, cwd=folder, capture_output=True, check=True)
            spent = _waited_for() - before
        before = _waited_for()
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
        return spent + _waited_for() - before
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)


def _waited_for() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime
