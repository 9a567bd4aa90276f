"""A real workload, profiled by ebpfprof and py-spy at the same time."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from ebpfprof.capture.process import procfs
from tests import needs, profiling
from tests.integration.runtimes.interpreters import PY_SPY

OUR_HZ, THEIR_HZ, CPU_SECONDS = 499, 200, 22
# A collection would be one draw of py-spy's, with a great weight. mypy turns them on again.
MYPY = """
import gc, sys
sys.path.insert(0, sys.argv.pop(1))
import mypy.main
gc.disable()
gc.enable = gc.disable
print(flush=True)
input()
mypy.main.main()
"""


class Shares:
    """The share of each function as the innermost, and the variance of that estimate."""

    def __init__(self, draws):
        """A draw is a function, its file, and a weight."""
        self._weights, self._squares, self.count = Counter(), Counter(), 0
        for function, file, weight in draws:
            key = function.rpartition(".")[2], Path(file).name
            self._weights[key] += weight
            self._squares[key] += weight**2
            self.count += 1

    def of(self, key):
        return self._weights[key] / self._weights.total()

    def variance(self, key):
        return self._squares[key] / self._weights.total() ** 2

    @property
    def hottest(self):
        return [key for key, _ in self._weights.most_common(10)]


def our_draws(profile, thread):
    for stack, weight in profile.folded("--lines", "--thread", thread).items():
        for frame in reversed(stack):
            function, _, place = frame.removesuffix(")").partition(" (")
            file = place.rpartition(":")[0]
            if file.endswith(".py") or file.startswith("<"):
                yield from [(function, file, 1)] * round(weight * OUR_HZ / 1e9)
                break


def their_draws(path, clock):
    """py-spy samples by the wall clock, which also counts its own pauses and any wait for a CPU.
    Their share changes from phase to phase, so a sample gets the CPU time until the next."""
    events, stack, leaves = json.loads(path.read_text()), [], {}
    own = (event for event in events if event["tid"] == events[0]["tid"])
    for microseconds, changes in itertools.groupby(own, lambda event: event["ts"]):
        for change in changes:
            if change["ph"] == "B":
                stack.append((change["name"], change["args"]["filename"]))
            else:
                stack.pop()
        if stack:
            leaves[microseconds / 1e6] = stack[-1]
    weights = np.diff(np.interp(list(leaves), *zip(*clock, strict=True)))
    return [(*leaf, weight) for leaf, weight in zip(leaves.values(), weights, strict=False)]


def watch(target):
    """Pairs of wall time and the main thread's CPU time, until it has done enough."""
    start, clock = time.monotonic(), []
    while not clock or clock[-1][1] - clock[0][1] < CPU_SECONDS:
        time.sleep(0.25 if clock else 0)
        if target.poll() is not None:
            break
        spent = int(procfs.read(target.pid, "schedstat").split()[0]) / 1e9
        clock.append((time.monotonic() - start, spent))
    return clock


@pytest.mark.long
@pytest.mark.timeout(400)
def test_the_hottest_functions_of_mypy_are_py_spys(tmp_path):
    import mypy

    # Its wheel holds the Python sources beside what was compiled from them.
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(mypy.__file__).parent, tmp_path / "mypy", ignore=compiled)
    command = [sys.executable, "-c", MYPY, tmp_path, "--cache-dir", "/dev/null"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    flags = [*profiling.CPU_ONLY, "--no-web", "--hz", OUR_HZ]
    output = tmp_path / "py-spy.json"
    spy = [needs.file(PY_SPY), "record", "-r", THEIR_HZ, "-f", "chrometrace", "-o", output]
    with profiling.started(command, cwd=needs.REPOSITORY, **pipes) as target:
        target.stdout.readline()
        with (
            profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile,
            profiling.started([*spy, "-p", target.pid], stdout=subprocess.PIPE) as peer,
        ):
            peer.stdout.readline()
            print(file=target.stdin, flush=True)
            clock = watch(target)
            peer.send_signal(signal.SIGINT)
            target.kill()
            peer.communicate()

    # mypy's other threads queue for the CPUs, so the main one is compared.
    ours, theirs = Shares(our_draws(profile, target.pid)), Shares(their_draws(output, clock))
    print(f"{ours.count} and {theirs.count} samples")
    errors = {
        key: (ours.variance(key) + theirs.variance(key)) ** 0.5
        for key in ours.hottest + theirs.hottest
    }
    for key, error in errors.items():
        print(f"{ours.of(key):6.2%} {theirs.of(key):6.2%} ± {error:.2%}", *key)
    assert profile.complete > 0.99
    for key, error in errors.items():
        assert abs(ours.of(key) - theirs.of(key)) < 4 * error, key
    # Enough samples that one of the ten could not be missing from either profile unnoticed.
    assert all(4 * ours.variance(key) ** 0.5 < ours.of(key) for key in ours.hottest)
    assert all(4 * theirs.variance(key) ** 0.5 < theirs.of(key) for key in theirs.hottest)
