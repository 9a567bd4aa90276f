"""How targets end, against what their parents are told."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests import needs, profiling
from tests.unit.system.host import Cgroup, daemon

LIMIT = 100_000_000
OUTGROW = needs.REPOSITORY / "tests/programs/outgrow.py"
WAYS = {
    "return": (0, None),
    "thread": (5, None),
    "bare": (6, None),
    "abort": (None, signal.SIGABRT),
    "kill": (None, signal.SIGKILL),
}


@pytest.fixture
def limited():
    """The list of processes of a cgroup with little memory and no swap."""
    needs.root()
    root, name = Path("/sys/fs/cgroup"), f"ebpfprof-test-{os.getpid()}"
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    if own := next((path for _, controllers, path in lines if controllers == "memory"), None):
        folder = root / f"memory{own}" / name
        limits = {"memory.limit_in_bytes": LIMIT, "memory.swappiness": 0}
    else:
        folder, limits = root / name, {"memory.max": LIMIT, "memory.swap.max": 0}
    try:
        folder.mkdir()
    except OSError:
        needs.lacking("a memory cgroup")
    try:
        if not (folder / next(iter(limits))).exists():
            needs.lacking("the memory controller")
        for file, value in limits.items():
            if (folder / file).exists():
                (folder / file).write_text(str(value))
        yield folder / "cgroup.procs"
    finally:
        folder.rmdir()


def endings(profile):
    return {e["pid"]: (e["status"], e["signal"], e["oom_killed"]) for e in profile.report["exits"]}


def test_every_way_to_end_is_told_apart(build, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        profiling.started([build("endings.c", "-pthread"), *WAYS], **pipes) as target,
        profiling.attached(tmp_path / "r", target.pid) as profile,
    ):
        subprocess.run(["false"], check=False)
        printed = map(str.split, target.communicate("\n")[0].splitlines())
    expected = {int(pid): (*WAYS[way], False) for way, pid in printed}
    assert len(expected) == len(WAYS)
    assert endings(profile) == expected | {target.pid: (7, None, False)}
    assert f"endings {target.pid} exited with 7 after" in profile.stdout
    assert "was killed by SIGKILL" in profile.stdout and "for memory" not in profile.stdout


def test_a_kill_for_memory_comes_first_with_what_grew_last(limited, tmp_path):
    command = [needs.file("/usr/bin/python3"), OUTGROW, limited]
    flags = ["--max-overhead", "off", "--no-gc"]
    profile = profiling.run(tmp_path / "r", command, flags, input="\n", check=False)
    assert list(endings(profile).values()) == [(None, signal.SIGKILL, True)]
    assert 0.9 * LIMIT < profile.report["exits"][0]["peak_rss_bytes"] < 1.3 * LIMIT
    finding = profile.report["findings"][0]
    assert "killed for memory" in finding["text"]
    assert (finding["function"], finding["line"]) == ("export_report", 13)
    sections = profile.stderr.split("\n\n")
    assert " RSS " in sections[0] and sections[1].startswith("EXIT")


def test_the_daemon_tells_of_a_kill_for_memory(limited, tmp_path):
    with Cgroup() as cgroup:
        if limited.parent.parent == cgroup.mount:
            for file in ("memory.max", "memory.swap.max"):
                if (limit := limited.with_name(file)).exists():
                    (cgroup.path / file).write_text(limit.read_text())
            limited = cgroup.path / "cgroup.procs"
        with daemon(tmp_path / "r", cgroup) as profile:
            victim = cgroup.start(sys.executable, OUTGROW, limited, stdin=subprocess.DEVNULL)
            assert victim.wait() == -signal.SIGKILL
    assert endings(profile) == {victim.pid: (None, signal.SIGKILL, True)}
    assert "killed for memory" in profile.report["findings"][0]["text"]
