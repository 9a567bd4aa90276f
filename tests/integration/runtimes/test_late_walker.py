"""An attach loads only the walkers that its targets need. Later they may need another."""

import re
import subprocess
import time
from pathlib import Path

import pytest

from tests import profiling
from tests.integration.runtimes.interpreters import python, ruby
from tests.unit.system.host import Cgroup, daemon

PYTHON = """
import os, time
def inner():
    while not os.path.exists({seen!r}): bytearray(100_000)
def afterwards():
    end = time.thread_time() + 0.5
    while time.thread_time() < end: sum(range(10_000))
def outer(): inner(), afterwards()
outer()
"""
WAIT = "puts; $stdout.flush; $stdin.gets"
EMBED = """
require "fiddle"
python = Fiddle.dlopen("libpython3.11.so.1.0")
Fiddle::Function.new(python["Py_Initialize"], [], Fiddle::TYPE_VOID).call
Fiddle::Function.new(python["PyRun_SimpleString"], [Fiddle::TYPE_VOIDP], Fiddle::TYPE_INT)
  .call(ARGV.last)
"""


def release_once_seen(profile, seen, *kinds):
    """Lets the target go on when these profiles have had its frames, however long that takes."""
    for kind in kinds:
        while not profiling.under(profile.folded(profile=kind), "outer", "inner"):
            time.sleep(0.2)
    seen.touch()


def check_frames(profile, *callers):
    assert profile.under(*callers, "<module>", "outer", "afterwards").total() > 0.4e9
    assert profile.share("[lost]") == 0


@pytest.mark.parametrize("arrival", ["exec", "exec from ruby", "child", "dlopen"])
def test_a_runtime_that_turns_up_later_gets_its_frames(arrival, tmp_path):
    waiting = {
        "exec": ["sh", "-c", 'echo; read line; exec "$@"', "sh"],
        "exec from ruby": [ruby("3.1"), "-e", f"{WAIT}; exec(*ARGV)"],
        "child": ["sh", "-c", 'echo; read line; "$@"; true', "sh"],
        "dlopen": [ruby("3.1"), "-e", WAIT + EMBED],
    }
    seen, flags = tmp_path / "seen", ["--hz", "1000", "--no-web"]
    command = [*waiting[arrival], python(11), "-Sc", PYTHON.format(seen=str(seen))]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile:
            print(file=target.stdin, flush=True)
            release_once_seen(profile, seen, "cpu", "alloc_space")
            assert target.wait() == 0
    check_frames(profile, *(["<main>"] if arrival == "dlopen" else []))


def test_a_runtime_that_starts_under_the_daemon_gets_its_frames(tmp_path):
    seen = tmp_path / "seen"
    with Cgroup() as cgroup, daemon(tmp_path / "out", cgroup, "--hz", "499") as profile:
        target = cgroup.start(python(11), "-Sc", PYTHON.format(seen=str(seen)))
        release_once_seen(profile, seen, "cpu")
        target.wait()
    check_frames(profile)


def largest_program(path, command):
    """The verified instructions of the largest program that an attach to the command loads."""
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(path, target.pid) as profile:
            files = Path(f"/proc/{profile.process.pid}/fdinfo").iterdir()
            # Other descriptors come and go.
            found = subprocess.run(["cat", *files], capture_output=True, text=True).stdout
    return max(map(int, re.findall(r"verified_insns:\s+(\d+)", found)))


def test_only_the_walkers_of_the_targets_are_verified(tmp_path):
    native = largest_program(tmp_path / "sh", ["sh", "-c", "echo; read line"])
    with_ruby = largest_program(tmp_path / "ruby", [ruby("3.1"), "-e", WAIT])
    command = [python(11), "-uSc", "input('\\n')"]
    with_python = largest_program(tmp_path / "python", command)
    assert native < with_ruby < with_python
