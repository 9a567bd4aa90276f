"""Verdicts from snapshots, through each command and output."""

import json
import time

import pytest

from ebpfprof.recording.memory_facts import MemoryHistory
from ebpfprof.recording.reader import Recording
from tests import needs, profiling
from tests.integration.snapshots.taking import ready
from tests.unit.system.host import Cgroup, daemon, metrics

RATES = {"lose": 200e3, "enqueue": 120e3, "journal_append": 400e3, "load_image": 1e6}
HOLDERS = {"lose": None, "enqueue": "queue", "journal_append": "journal", "load_image": "images"}


@pytest.fixture(scope="module")
def service(build):
    return build("snapshots/native_service.c", "-fno-optimize-sibling-calls")


@pytest.fixture(scope="module")
def leaking(service, tmp_path_factory):
    needs.root()
    path = tmp_path_factory.mktemp("leaks") / "profile"
    with ready([service, *RATES]) as target:
        result = profiling.ebpfprof("leaks", target.pid, "-d", 24, "--no-web", "-o", path)
    return profiling.Profile(path, result.stdout)


def growing(report):
    return {leak["held_by"]: leak for leak in report["leaks"] if leak["verdict"] == "growing"}


def test_each_leak_has_its_holder_and_its_own_rate(leaking):
    found = growing(leaking.report)
    assert set(found) == set(HOLDERS.values())
    for way, holder in HOLDERS.items():
        leak = found[holder]
        assert leak["bytes_per_second"] == pytest.approx(RATES[way], rel=0.2)
        assert (leak["heap"], leak["reachable"]) == ("native", holder is not None)
        # Whether the probes meet a line depends on their budget. They must never name another.
        assert leak["function"] in (way, None)
    assert "held by queue" in leaking.stdout and "block, lost" in leaking.stdout


def test_the_report_has_the_last_snapshot(leaking):
    (memory,) = leaking.report["memory"]
    assert sum(memory["parts"].values()) == memory["rss_bytes"] and memory["lost_bytes"] > 1e6
    sessions = next(row for row in memory["holders"] if row["held_by"] == "sessions")
    assert sessions["objects"] == pytest.approx(20_000, rel=0.01)


def test_the_holders_are_a_profile(leaking):
    held = leaking.folded(profile="held_space")
    assert profiling.under(held, "sessions").total() == pytest.approx(20_000 * 128, rel=0.01)
    assert profiling.under(held, "[lost blocks]").total() > 1e6


def test_diff_names_the_holders_that_have_grown(leaking):
    with Recording.open(leaking.path) as recording:
        (history,) = recording.facts(MemoryHistory).values()
    early = history.times_ns[1] / 1e9 + 0.01
    flags = "--profile", "held_space", "--range-a", 0, early, "--json", "--fail-above", 10
    result = profiling.ebpfprof("diff", leaking.path, leaking.path, *flags, check=False)
    changed = {finding["function"] for finding in json.loads(result.stdout)["findings"]}
    assert result.returncode == 3 and changed == {"images", "journal", "queue", "[lost blocks]"}


def test_attach_takes_snapshots_only_of_a_target_that_grows(service, tmp_path):
    with (
        ready([service]) as steady,
        ready([service, "enqueue"]) as leaky,
        profiling.attached(tmp_path / "p", steady.pid, leaky.pid, flags=["--no-web"]) as profile,
    ):
        while not (found := growing(profiling.Profile(profile.path).report)).get("queue"):
            time.sleep(2)
    assert [leak["pid"] for leak in found.values()] == [leaky.pid]
    assert [memory["pid"] for memory in profile.report["memory"]] == [leaky.pid]


@pytest.mark.long
@pytest.mark.timeout(600)
def test_the_daemon_raises_the_alert_with_its_default_settings(service, tmp_path):
    with Cgroup() as cgroup, daemon(tmp_path / "out", cgroup) as profile:
        steady, leaky = cgroup.start(service), cgroup.start(service, "enqueue", "load_image")
        while not (found := growing(profiling.Profile(profile.path).report)).get("queue"):
            time.sleep(10)
        assert metrics(profile.url)["ebpfprof_heap_sites growing"] >= 1
    assert {leak["pid"] for leak in found.values()} == {leaky.pid} != {steady.pid}
