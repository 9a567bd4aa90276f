"""An interpreted program's sleep is charged to its line."""

import json

import pytest

from tests import needs, profiling
from tests.integration.runtimes.interpreters import RUBIES, python, stripped_python
from tests.integration.waiting.scenes import PIPES, near, weight

PYTHON = """import select, threading, time
def parked():
    time.sleep(1000)
def nap():
    start = time.monotonic_ns()
    time.sleep(1)
    return time.monotonic_ns() - start
threading.Thread(target=parked, daemon=True).start()
time.sleep(0.2)
print(flush=True)
while not select.select([0], [], [], 0.02)[0]:  # One long wait here could outlast the nap.
    pass
print(nap())
"""
RUBY = """def parked
  $stdout.puts; $stdout.flush
  sleep
end
parked
"""
FLAGS = ["--no-web", "--heap", "off", "--no-gc", "--off-cpu"]


def test_python(tmp_path):
    (script := tmp_path / "naps.py").write_text(PYTHON)
    with profiling.started([python(11), "-S", script], **PIPES) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "out", target.pid, flags=FLAGS) as profile:
            napped = json.loads(target.communicate("\n")[0])
            profile.process.wait()
    stacks = profile.folded("--lines", profile="offcpu")
    queued = profile.folded("--lines", profile="runqueue")
    assert weight(stacks + queued, f"nap ({script}:6)") == near(napped)
    assert weight(stacks, f"parked ({script}:3)") > napped
    longest = profile.report["waiting"]["longest"]
    assert (longest["function"], longest["line"], longest["ongoing"]) == ("nap", 6, False)


POOL = """import threading, time
def parked():
    started.wait()
    time.sleep(1000)
started = threading.Barrier(1001)
for _ in range(1000):
    threading.Thread(target=parked, daemon=True).start()
started.wait()
print(flush=True), input()
"""


@pytest.mark.parametrize("minor", [11, 14])
def test_a_large_idle_pool_has_whole_stacks(tmp_path, minor):
    with profiling.started([stripped_python(minor, tmp_path), "-Sc", POOL], **PIPES) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "out", target.pid, flags=[*FLAGS, "-d", "2"]) as profile:
            profile.process.wait()
    stacks = profile.folded(profile="offcpu")
    assert weight(stacks, "[truncated]") < 0.01 * weight(stacks, "parked")


@pytest.mark.long
def test_ruby_that_is_asleep_already(tmp_path):
    (script := tmp_path / "naps.rb").write_text(RUBY)
    with profiling.started(
        [needs.file(RUBIES["3.1"]), "--disable-gems", script], **PIPES
    ) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "out", target.pid, flags=[*FLAGS, "-d", "1"]) as profile:
            profile.process.wait()
    assert weight(profile.folded("--lines", profile="offcpu"), f"parked ({script}:3)") == near(1e9)
