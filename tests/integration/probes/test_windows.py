"""Under a budget, probes are armed for as long as it pays for."""

import os
import signal
import statistics
import time

import pytest

from tests.integration.probes.running import CLOSED, LINGER, OPEN, tallying, target, tell
from tests.integration.probes.soak import changed_code

MS = 10**6
PROBES = ["pushed", "pushed:return", "free", "rare"]


def narrow(seen):
    return [window for window in seen["windows"] if not window["continuous"]]


@pytest.mark.parametrize("way", ["", "kept"])
def test_a_busy_target_gets_short_windows_within_the_budget(build, tmp_path, way):
    plan = {"probes": PROBES, "linger": ["free"], "linger_ns": MS, "way": way}
    with (
        target(build("probed.c", "-pthread"), "surge", 0) as probed,
        tell(probed) or tallying(tmp_path, "attach", probed.pid, **plan) as profile,
    ):
        profile.until(lambda seen: len(narrow(seen)) >= 12)
        profile.until(
            lambda seen: seen["hits"]["free"][LINGER] > seen["hits"]["pushed"][LINGER] + 100
        )
        profile.end()
        assert not changed_code(probed.pid)
    seen, windows = profile.seen, narrow(profile.seen)
    span = windows[-1]["end"] - windows[0]["start"]
    # A window is sized by its cost, so it is longer for a target that waits for a CPU.
    assert statistics.median(window["cost_ns"] for window in windows) < 4 * MS
    assert sum(window["cost_ns"] for window in windows[1:-1]) < 0.015 * span + 10 * MS
    assert seen["arming_ns"] < 0.015 * span + 20 * MS
    assert len({window["number"] for window in windows}) == len(windows)
    assert len({(w["start"] - w["since"]) // MS for w in windows}) > 3
    assert all(w["lingered"] >= w["end"] + MS for w in windows)
    assert seen["hits"]["pushed"][OPEN] > seen["hits"]["pushed"][CLOSED]


def test_probes_stay_armed_while_cheap_and_narrow_when_the_target_surges(build, tmp_path):
    with (
        target(build("probed.c", "-pthread"), "seldom", 20) as probed,
        tallying(tmp_path, "attach", probed.pid, probes=PROBES) as profile,
    ):
        quiet = profile.until(lambda seen: len(seen["windows"]) >= 3)["windows"]
        assert all(w["continuous"] and w["number"] == quiet[0]["number"] for w in quiet)
        tell(probed)
        profile.until(lambda seen: len(narrow(seen)) >= 3)
        profile.end()
    wide = [window for window in profile.seen["windows"] if window["continuous"]]
    assert sum(window["cost_ns"] for window in wide) < 100 * MS


def test_ctrl_z_leaves_nothing_armed(build, tmp_path):
    with (
        target(build("probed.c", "-pthread"), "seldom", 20) as probed,
        tallying(tmp_path, "attach", probed.pid, probes=PROBES) as profile,
    ):
        before = profile.until(lambda seen: seen["windows"])["windows"][-1]["number"]
        assert changed_code(probed.pid)
        profile.process.send_signal(signal.SIGTSTP)
        assert os.WIFSTOPPED(os.waitpid(profile.process.pid, os.WUNTRACED)[1])
        stopped = time.monotonic_ns()
        assert not changed_code(probed.pid)
        profile.process.send_signal(signal.SIGCONT)
        seen = profile.until(lambda seen: seen["windows"][-1]["start"] > stopped)
        profile.end()
    after = next(window for window in seen["windows"] if window["start"] > stopped)
    assert after["number"] > before and after["since"] > stopped and not after["continuous"]


def test_without_a_quick_way_to_disarm_it_stops_and_says_why(build, tmp_path):
    with (
        target(build("probed.c", "-pthread"), "busy", 1) as probed,
        tallying(tmp_path, "attach", probed.pid, way="pmu", probes=["pushed"]) as profile,
    ):
        profile.until(lambda seen: seen["reasons"])
        profile.end()
    assert any("tracefs" in notice for notice in profile.report["notices"])


@pytest.mark.long
@pytest.mark.timeout(400)
def test_a_target_that_holds_its_memory_map_is_left_alone_after_a_few_stalls(build, tmp_path):
    with (
        target(build("probed.c", "-pthread"), "populate", 2048) as probed,
        tallying(tmp_path, "attach", probed.pid, probes=["pushed"]) as profile,
    ):
        seen = profile.until(lambda seen: seen["reasons"], 300)
        time.sleep(3)
        assert not changed_code(probed.pid)
        profile.end()
    assert "stalled" in seen["reasons"][0]
