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

import pytest

from tests import needs, profiling
from tests.runtimes.interpreters import PY_SPY

# py-spy's pauses are longer in deep stacks, and count as time there. So it must pause seldom.
OUR_HZ, THEIR_HZ, SECONDS = 499, 100, 45
# A collection stays at one line for long, which `Shares` would take for a stalled target.
MYPY = """
import gc, os, sys
os.nice(-20)  # py-spy would count the wait for a CPU
sys.path.insert(0, sys.argv.pop(1))
import mypy.main
gc.disable()
print(flush=True)
input()
mypy.main.main()
"""


class Shares:
    """The share of each function as the innermost, and the variance of that estimate."""

    def __init__(self, draws):
        """A draw is a function, its file, and how many samples stand or fall together."""
        self.counts, self._squares = Counter(), Counter()
        for function, file, samples in draws:
            key = function.rpartition(".")[2], Path(file).name
            self.counts[key] += samples
            self._squares[key] += samples**2

    def of(self, key):
        return self.counts[key] / self.counts.total()

    def variance(self, key):
        return self._squares[key] / self.counts.total() ** 2

    @property
    def hottest(self):
        return [key for key, _ in self.counts.most_common(10)]


def our_draws(profile, thread):
    for stack, weight in profile.folded("--lines", "--thread", thread).items():
        for frame in reversed(stack):
            function, _, place = frame.removesuffix(")").partition(" (")
            file = place.rpartition(":")[0]
            if file.endswith(".py") or file.startswith("<"):
                yield from [(function, file, 1)] * round(weight * OUR_HZ / 1e9)
                break


def their_draws(path):
    """py-spy samples by the wall clock. Samples of a target that has not moved are one draw."""
    document = json.loads(path.read_text())
    thread = next(each for each in document["profiles"] if "MainThread" in each["name"])
    for stack, repeats in itertools.groupby(filter(None, thread["samples"])):
        frame = document["shared"]["frames"][stack[-1]]
        yield frame["name"], frame["file"], len(list(repeats))


@pytest.mark.long
def test_the_hottest_functions_of_mypy_are_py_spys(tmp_path):
    import mypy

    # Its wheel holds the Python sources beside what was compiled from them.
    compiled = shutil.ignore_patterns("*.so", "__pycache__")
    shutil.copytree(Path(mypy.__file__).parent, tmp_path / "mypy", ignore=compiled)
    command = [sys.executable, "-c", MYPY, tmp_path, "--cache-dir", "/dev/null"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    flags = [*profiling.CPU_ONLY, "--no-web", "--hz", OUR_HZ]
    output = tmp_path / "py-spy.json"
    spy = [needs.file(PY_SPY), "record", "-r", THEIR_HZ, "-f", "speedscope", "-o", output]
    with profiling.started(command, cwd=needs.REPOSITORY, **pipes) as target:
        target.stdout.readline()
        with (
            profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile,
            profiling.started([*spy, "-p", target.pid], stdout=subprocess.PIPE) as peer,
        ):
            peer.stdout.readline()
            print(file=target.stdin, flush=True)
            time.sleep(SECONDS)
            peer.send_signal(signal.SIGINT)
            target.kill()
            peer.communicate()

    # mypy's other threads queue for the CPUs, so the main one is compared.
    ours, theirs = Shares(our_draws(profile, target.pid)), Shares(their_draws(output))
    print(f"{ours.counts.total()} and {theirs.counts.total()} samples")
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
