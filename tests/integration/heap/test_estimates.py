"""Totals from windows, with default flags, against what the programs count themselves."""

import re
import subprocess
import time

import pytest

from tests import needs, profiling
from tests.integration.heap import programs, servers

FLAGS = ("--no-web",)


def paced(build, folder, kinds, seconds, allocator="glibc"):
    """The heap's JSON, and each site's bytes as estimated and as counted."""
    with (
        programs.waiting([programs.built(build, "heap_paces.c", allocator), *kinds]) as target,
        profiling.attached(folder / "r", target.pid, flags=FLAGS) as profile,
    ):
        programs.go(target)
        assert target.stdout.readline() == "counting\n"
        time.sleep(seconds)
        programs.go(target)
        ledger = programs.read_ledger(target)
    found, heap = programs.measured(profile), profile.report["heap"]
    sites = {name: (found[name][1], counted[1]) for name, counted in ledger.items()}
    print(heap["estimate"], sites)
    assert heap["mode"] == "windowed" and not heap["lower_bound"]
    for key, column in (("allocs", 0), ("alloc_bytes", 1)):
        truth = sum(counted[column] for counted in ledger.values())
        assert heap["estimate"][key]["low"] <= truth <= heap["estimate"][key]["high"]
        assert heap["estimate"][key]["low"] <= heap[key] <= heap["estimate"][key]["high"]
    return heap, sites


@pytest.mark.parametrize("kinds", ["brisk steady", "busy steady", "tight busy", "calm sudden"])
def test_a_share_between_threads_is_right_or_has_a_range_that_holds_it(build, tmp_path, kinds):
    heap, sites = paced(build, tmp_path, kinds.split(), 10)
    ranges = {r["function"]: (r["low"], r["high"]) for r in heap["estimate"]["rough_shares"]}
    for name, (estimated, counted) in sites.items():
        share = estimated / heap["alloc_bytes"]
        low, high = ranges.get(name, (share - 0.05, share + 0.05))
        assert low <= counted / sum(counted for _, counted in sites.values()) <= high


def test_a_quiet_thread_keeps_its_share_beside_a_busy_one(build, tmp_path):
    heap, sites = paced(build, tmp_path, ["busy", "quiet"], 10)
    truth = sum(counted for _, counted in sites.values())
    for estimated, counted in sites.values():
        assert estimated / heap["alloc_bytes"] == pytest.approx(counted / truth, abs=0.05)
    # Wall time alone gives a hundredth.
    assert truth / 5 < heap["alloc_bytes"] < truth * 5


@pytest.mark.long
def test_a_slow_allocator_is_not_taken_for_a_fast_one(build, tmp_path):
    heap, sites = paced(build, tmp_path, ["tight"], 10, "musl")
    assert sites["tight_site"][1] / 5 < heap["alloc_bytes"] < sites["tight_site"][1] * 5


def test_bursts_that_free_all_they_take_leave_nothing_live(build, tmp_path):
    heap, _ = paced(build, tmp_path, ["dense"], 6)
    assert heap["live"] < 100


@pytest.mark.long
@pytest.mark.parametrize(
    "kinds",
    ["tight", "steady", "light", "clumps", "phases", "pool", "busy steady", "dense steady quiet"],
)
def test_the_interval_holds_the_truth(build, tmp_path, kinds):
    paced(build, tmp_path, kinds.split(), 15)


def jemalloc_requests(port):
    command = [needs.tool("redis-cli"), "-p", str(port), "memory", "malloc-stats"]
    statistics = subprocess.check_output(command, text=True)
    return int(re.search(r"^total:(?: +\d+){5} +(\d+)", statistics, re.MULTILINE)[1])


@pytest.mark.long
def test_the_interval_holds_what_the_allocator_of_redis_counts(tmp_path):
    with (
        servers.serving("redis", tmp_path) as (pid, port),
        servers.loaded("redis", port),
        profiling.attached(tmp_path / "r", pid, flags=FLAGS) as profile,
    ):
        before = jemalloc_requests(port)
        time.sleep(15)
        truth = jemalloc_requests(port) - before
    heap = profile.report["heap"]
    print(truth, heap["allocs"], heap["estimate"])
    assert heap["estimate"]["allocs"]["low"] <= truth <= heap["estimate"]["allocs"]["high"]
    assert truth / 3 < heap["allocs"] < truth * 3
