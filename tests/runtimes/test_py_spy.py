"""A real workload, profiled by ebpfprof and py-spy at the same time."""

import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest

from ebpfprof.process import procfs
from tests import needs, profiling
from tests.runtimes.interpreters import PY_SPY


def innermost_functions(stacks):
    """Shares by (function, file name), from stacks of `function (file:line)`."""
    weights = Counter()
    for stack, weight in stacks.items():
        places = (frame.removesuffix(")").partition(" (") for frame in reversed(stack))
        for function, _, place in places:
            file = place.rpartition(":")[0]
            if file.endswith(".py") or file.startswith("<"):
                weights[function.rpartition(".")[2], Path(file).name] += weight
                break
    return Counter({key: weight / weights.total() for key, weight in weights.items()})


@pytest.mark.long
@pytest.mark.timeout(900)
def test_the_hottest_functions_of_mypy_are_py_spys(tmp_path):
    import mypy

    # Its wheel holds the Python sources beside what was compiled from them.
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(mypy.__file__).parent, tmp_path / "mypy", ignore=compiled)
    check = (
        f"import sys; sys.path.insert(0, '{tmp_path}'); input(); import mypy.main as m; m.main()"
    )
    command = [sys.executable, "-c", check, "--cache-dir", "/dev/null"]
    how = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "cwd": needs.REPOSITORY}
    flags = [*profiling.CPU_ONLY, "--no-web", "--hz", "999"]
    theirs = tmp_path / "py-spy.txt"
    with (
        profiling.started(command, **how) as target,
        profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile,
    ):
        spy = [needs.file(PY_SPY), "record", "-p", target.pid, "-r", 100, "-f", "raw", "-o", theirs]
        with profiling.started(spy, stdout=subprocess.PIPE) as peer:
            peer.stdout.readline()
            print(file=target.stdin, flush=True)
            while target.poll() is None and procfs.cpu_seconds(target.pid) < 40:
                time.sleep(0.5)
            target.kill()
            target.wait()
            peer.communicate()

    lines = (line.rpartition(" ") for line in theirs.read_text().splitlines())
    counts = Counter({tuple(stack.split(";")): int(count) for stack, _, count in lines})
    ours, spied = innermost_functions(profile.folded("--lines")), innermost_functions(counts)
    assert counts.total() > 3000 and profile.complete > 0.99
    for key in dict(ours.most_common(10) + spied.most_common(10)):
        print(f"{ours[key]:6.2%} {spied[key]:6.2%}", *key)
    # py-spy samples by the wall clock, so this needs a core for the target alone.
    for key in dict(ours.most_common(10) + spied.most_common(10)):
        noise = (max(ours[key], spied[key]) / counts.total()) ** 0.5
        assert abs(ours[key] - spied[key]) < 4 * noise + 0.1 * spied[key], key
