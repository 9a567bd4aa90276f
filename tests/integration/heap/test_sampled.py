"""`--heap sampled`: unbiased without a budget, and fair and harmless with one."""

import re

import pytest

from ebpfprof.recording.heap_facts import Details
from ebpfprof.recording.reader import Recording
from tests import profiling
from tests.integration.heap import programs
from tests.integration.heap.programs import built, measured, profiled

BROKEN = """
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
HeapTracker.add_tallies = None
"""


@pytest.mark.parametrize("interval", [800, pytest.param(None, marks=pytest.mark.long)])
def test_estimates_are_close_without_a_budget(build, tmp_path, interval):
    """That interval gives little more than 100,000 samples. Left to itself it takes many more."""
    env = programs.patched(tmp_path, programs.FIXED_INTERVAL.format(interval) if interval else "")
    command = [built(build, "heap_ledger.c"), 120_000, "spread"]
    profile, ledger = profiled(tmp_path, command, programs.UNBUDGETED, env)
    found, heap = measured(profile), profile.report["heap"]
    total = sum(size for _, size, _, _ in ledger.values())
    print(heap["samples"], {name: found[name][1] / ledger[name][1] for name in ledger})
    assert heap["mode"] == "sampled" and 100_000 <= heap["samples"] < heap["allocs"]
    assert heap["alloc_bytes"] == pytest.approx(total, rel=0.02)
    for function, (_, size, _, _) in ledger.items():
        assert size > 0.05 * total and found[function][1] == pytest.approx(size, rel=0.05)
    assert all(row["live_bytes"] == 0 for row in profile.callers if row["caller"][:3] == "by_")


def test_shares_are_close_in_windows(build, tmp_path):
    command = [built(build, "heap_ledger.c"), 200_000_000, "mix"]
    profile, ledger = profiled(tmp_path, command, programs.QUIET)
    found, heap = measured(profile), profile.report["heap"]
    total = sum(size for _, size, _, _ in ledger.values())
    print(heap["samples"], {name: found[name][1] / heap["alloc_bytes"] for name in ledger})
    assert heap["mode"] == "windowed" and not heap["lower_bound"]
    assert heap["estimate"]["alloc_bytes"]["low"] < total < heap["estimate"]["alloc_bytes"]["high"]
    assert found["[skipped]"][1] < 0.1 * heap["alloc_bytes"]
    for function, (_, size, _, _) in ledger.items():
        assert found[function][1] / heap["alloc_bytes"] == pytest.approx(size / total, abs=0.1)
    with Recording.open(profile.path) as recording:
        groups = [row for details in recording.facts(Details).values() for row in details.groups]
    assert len({group for _, group, _ in groups}) > 1
    assert 0.5 < sum(size for _, _, size in groups) / heap["alloc_bytes"] < 1.001
    text = profiling.ebpfprof("report", profile.path).stdout
    assert all(
        words in text for words in ("heap: glibc, windowed", "overhead", "About", "estimates from")
    )


@pytest.mark.long
def test_windows_own_up_to_a_site_that_they_met_too_rarely(build, tmp_path):
    """Windows meet a handful of the huge blocks or none, so chance decides that site's share."""
    command = [built(build, "heap_ledger.c"), 50_000_000, "spread"]
    profile, ledger = profiled(tmp_path, command, programs.QUIET)
    words = r"rough: .*by_huge_blocks" if measured(profile)["by_huge_blocks"][0] else "be missing"
    assert any(re.search(words, notice) for notice in profile.report["notices"])
    del ledger["by_huge_blocks"]
    ours, truth = ({name: side[name][1] for name in ledger} for side in (measured(profile), ledger))
    for name, size in truth.items():
        share = size / sum(truth.values())
        assert ours[name] / sum(ours.values()) == pytest.approx(share, abs=0.1)


def test_a_command_that_uses_up_its_first_window_at_once_is_seen(build, tmp_path):
    env = programs.patched(tmp_path, programs.SLOW_LOOP)
    command = [built(build, "heap_ledger.c"), 200_000, "pairs"]
    profile = profiling.run(tmp_path / "r", command, programs.QUIET[1:], env=env, input="\n")
    assert profile.report["heap"]["allocator"] == "glibc" and profile.report["heap"]["allocs"] > 0


def test_a_samples_excess_weight_is_skipped_and_never_live(build, tmp_path):
    env = programs.patched(tmp_path, programs.FIXED_INTERVAL.format(2048 * 24))
    with (
        programs.waiting([built(build, "heap_ledger.c"), 400_000, "keep"]) as process,
        profiling.attached(tmp_path / "s", process.pid, flags=programs.UNBUDGETED, env=env) as p,
    ):
        programs.go(process)
        programs.read_ledger(process)
    found, heap = measured(p), p.report["heap"]
    # Each sample stands for 2,048 blocks, of which its stack is blamed for half.
    assert found["[skipped]"][0] == found["by_small_blocks"][0] == 1024 * heap["samples"]
    assert heap["live"] == found["by_small_blocks"][0]
    assert heap["allocs"] == pytest.approx(400_000, rel=0.33)


def test_children_that_are_forked_in_windows_are_unharmed(build, tmp_path):
    """The program checks how each of them ends."""
    command = [built(build, "heap_ledger.c"), 300, "fork"]
    profile, _ = profiled(tmp_path, command, (*programs.QUIET, "--max-overhead", "30"))
    assert measured(profile)["by_malloc_call"][0] > 0
    assert not programs.growing(profile.report)


def test_a_failure_of_the_collector_costs_only_its_own_data(build, tmp_path):
    env = programs.patched(tmp_path, BROKEN) | {"EBPFPROF_DEBUG": ""}
    # With its probes still armed, this would take many minutes.
    command = [built(build, "heap_ledger.c"), 150_000_000, "pairs"]
    path = tmp_path / "failed.ebpfprof"
    profile = profiling.run(path, command, ["--heap", "exact"], env=env, input="\n")
    assert profile.stdout.endswith("done\n") and profile.report["cpu"]["samples"] > 50
    assert any("heap collector failed" in notice for notice in profile.report["notices"])
    assert profile.report["heap"]["allocs"] is None and not profile.report["leaks"]
