"""No breakpoint stays where the profiler could not take it out, or would not count its cost."""

import os
import signal
import time

import pytest

from ebpfprof.capture.process.cgroups import cpu_cgroups
from tests import needs, profiling
from tests.integration import harm
from tests.integration.probes.running import NO_BUDGET, tallying, target, tell
from tests.unit.system.host import proc
from tests.vm.traces import changed_code, eventually_empty

PROBES = ["pushed", "free"]
rounds = pytest.mark.parametrize("attempt", range(harm.ROUNDS))


class Cgroup:
    def __init__(self, folder):
        self.folder = folder
        self.joining = ["sh", "-c", 'echo $$ >"$0"/cgroup.procs && exec "$@"', folder]

    def limit(self, microseconds):
        """Of each 100 ms. None lifts it."""
        if (self.folder / "cpu.max").exists():
            (self.folder / "cpu.max").write_text(str(microseconds or "max"))
        else:
            (self.folder / "cpu.cfs_quota_us").write_text(str(microseconds or -1))

    def await_throttles(self, count):
        def throttles():
            words = (self.folder / "cpu.stat").read_text().split()
            return int(words[words.index("nr_throttled") + 1])

        before = throttles()
        eventually_empty(lambda: throttles() < before + count)


@pytest.fixture
def cgroup():
    needs.root()
    top = (cpu_cgroups(os.getpid()) or needs.lacking("the cpu controller"))[-1]
    if (controllers := top / "cgroup.subtree_control").exists():
        controllers.write_text("+cpu")
    (folder := top / f"ebpfprof-test-{os.getpid()}").mkdir()
    yield Cgroup(folder)
    eventually_empty((folder / "cgroup.procs").read_text)
    folder.rmdir()


def opened_after(time_ns):
    return lambda seen: [window for window in seen["windows"] if window["start"] > time_ns]


@rounds
def test_no_window_opens_while_the_profiler_is_out_of_quota(build, tmp_path, cgroup, attempt):
    """Another process of its cgroup uses up the quota in every period."""
    plan = {"probes": PROBES, "prefix": cgroup.joining}
    with (
        target(build("probed.c", "-pthread"), "surge", 0) as probed,
        tell(probed) or tallying(tmp_path, "attach", probed.pid, **plan) as profile,
    ):
        with profiling.started([*cgroup.joining, "sh", "-c", "while :; do :; done"]):
            cgroup.limit(10_000)
            profile.until(lambda seen: "quota" in seen["hindrances"])
            cgroup.await_throttles(3)
            since = time.monotonic_ns()
            cgroup.await_throttles(15)
            until = time.monotonic_ns()
        cgroup.limit(None)
        seen = profile.until(opened_after(until))
        profile.end()
    assert opened_after(since)(seen) == opened_after(until)(seen)
    assert any("CPU quota" in notice for notice in profile.report["notices"])


def test_a_quota_with_room_allows_windows_but_no_staying_armed(build, tmp_path, cgroup):
    plan = {"probes": PROBES, "prefix": cgroup.joining}
    with (
        target(build("probed.c", "-pthread"), "seldom", 100) as probed,
        tallying(tmp_path, "attach", probed.pid, **plan) as profile,
    ):
        cgroup.limit(80_000)
        profile.until(lambda seen: "quota" in seen["hindrances"])
        later = opened_after(time.monotonic_ns())
        seen = profile.until(lambda seen: len(later(seen)) > 3)
        profile.end()
    assert not any(window["ongoing"] for window in later(seen))


@rounds
def test_sigstop_takes_effect_once_the_probes_are_out(build, tmp_path, attempt):
    with (
        target(build("probed.c", "-pthread"), "seldom", 100) as probed,
        tallying(tmp_path, "attach", probed.pid, probes=PROBES) as profile,
    ):
        profile.until(lambda seen: seen["windows"] and seen["windows"][-1]["ongoing"])
        profile.process.send_signal(signal.SIGSTOP)
        eventually_empty(lambda: changed_code(probed.pid))
        eventually_empty(lambda: "State:\tT" not in proc(profile.process.pid, "status"))
        profile.process.send_signal(signal.SIGCONT)
        eventually_empty(lambda: not changed_code(probed.pid))
        profile.end()


@rounds
def test_a_forked_child_loses_the_breakpoints_that_it_inherits(build, tmp_path, attempt):
    """Only the parent is probed here, as in the half second that a child has to wait."""
    plan = {"probes": ["pushed"], "only_first": True}
    with (
        target(build("probed.c", "-pthread"), "spawn", 0) as parent,
        tallying(tmp_path, "attach", parent.pid, *NO_BUDGET, **plan) as profile,
    ):
        tell(parent)
        child = int(parent.stdout.readline())
        eventually_empty(lambda: changed_code(child))
        assert changed_code(parent.pid)
        profile.end()
