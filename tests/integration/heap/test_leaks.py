"""Verdicts on running programs, with default flags."""

import json
import os
import statistics

import pytest

from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.gc import churn
from tests.integration.heap import programs, servers
from tests.integration.heap.programs import built, growing, verdicts
from tests.integration.runtimes.go_programs import build_go

HONEST = ["churn", "mid_lived", "cache"]
MISLEADING = ["refilled", "unwritten", "evicting"]
BURSTS = ["merged", "burst"]
"""A leak would only fill the memory that these leave, and the heap would not grow."""
NEVER_KEPT = {"churn", "mid_lived", "no_leak", "refilled", "unwritten", "merged", "burst"}


def leaks(pid, folder, *flags):
    needs.root()
    path = folder / "leaks.ebpfprof"
    result = profiling.ebpfprof("leaks", pid, "--json", "--no-web", "-o", path, *flags)
    report = json.loads(result.stdout)
    print(report["heap"]["mode"], report["heap"]["samples"], "samples")
    for leak in report["leaks"]:
        print(leak["verdict"], leak["function"], leak["bytes_per_second"], leak["evidence"])
    return report


def watch_service(build, folder, allocator, ways, seconds, *flags):
    """The report, and the service's calls a second."""
    command = [built(build, "heap_service.c", allocator, *flags), seconds / 3.5, *ways]
    with programs.waiting(command) as service:
        programs.go(service)
        report = leaks(service.pid, folder, "-d", seconds)
        service.kill()
        rate = statistics.median(map(float, service.stdout))
    assert (report["heap"]["allocator"], report["heap"]["mode"]) == (allocator, "windowed")
    found = verdicts(report)
    assert all(found.get(way) != "plateau" for way in NEVER_KEPT), found
    return report, rate


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_only_the_leak_grows_among_misleading_blocks(build, tmp_path, allocator):
    """The leak is large, so that a short run on a loaded machine sees enough of it."""
    ways = [*HONEST, *MISLEADING, "leak"]
    report, _ = watch_service(build, tmp_path, allocator, ways, 16, "-DLEAK_ONE_IN=30")
    assert growing(report) == {"leak"}
    leak = report["leaks"][0]
    lines = (PROGRAMS / "heap_service.c").read_text().splitlines()
    assert "the leaking line" in lines[leak["line"] - 1]
    assert leak["file"].endswith("heap_service.c") and leak["wrappers"] == ["xmalloc"]
    assert verdicts(report)["churn"] == "churn"
    # A rate from snapshots is the leak's own, and needs no lower bound.
    assert (leak["least_bytes_per_second"] or 0) < leak["bytes_per_second"]
    first_section = profiling.ebpfprof("report", tmp_path / "leaks.ebpfprof").stdout.split("\n\n")[
        1
    ]
    assert first_section.startswith("LEAKS  GROWING") and "(via xmalloc)" in first_section


def test_the_demo_leaks_where_it_says(tmp_path):
    needs.root()
    path = tmp_path / "demo.ebpfprof"
    # Long enough for a verdict even if the probes change from windows to staying armed midway.
    profiling.ebpfprof("demo", "--no-web", "-d", 20, "-o", path)
    report = profiling.Profile(path).report
    assert growing(report) == {"check_session"}
    assert report["leaks"][0]["bytes_per_second"] == pytest.approx(200 * 512, rel=0.25)
    assert verdicts(report)["render_page"] == "churn"


@pytest.mark.long
@pytest.mark.parametrize("allocator", programs.LIBRARIES)
def test_one_block_in_500_at_five_million_calls_a_second(build, tmp_path, allocator):
    report, rate = watch_service(build, tmp_path, allocator, [*HONEST, "leak"], 30)
    print(f"{rate:,.0f} calls a second")
    assert growing(report) == {"leak"} and rate > 5e6
    # A round makes six calls.
    assert report["leaks"][0]["bytes_per_second"] == pytest.approx(rate / 6 / 500 * 64, rel=0.6)


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc", "musl"])
def test_nothing_grows_without_the_leak(build, tmp_path, allocator):
    report, _ = watch_service(
        build, tmp_path, allocator, [*HONEST, *MISLEADING, *BURSTS, "no_leak"], 30
    )
    assert not growing(report)


@pytest.mark.long
@pytest.mark.parametrize("allocator", ["glibc", "jemalloc"])
def test_leaks_of_constants_and_of_running_counters(build, tmp_path, allocator):
    ways = ["churn", "mid_lived", "refilled", "constant_leak", "counting_leak"]
    report, _ = watch_service(build, tmp_path, allocator, ways, 30)
    assert growing(report) == {"constant_leak", "counting_leak"}


@pytest.mark.long
@pytest.mark.parametrize(
    ("allocator", "workers"),
    [
        ("glibc", "4 48 byte 500"),
        ("jemalloc", "4 200 all 500"),
        ("glibc", "1 24 none 100"),
        ("glibc", "3 1000 serial 500"),
        ("glibc", "2 256 all 50 2000"),
    ],
)
def test_sites_that_write_alike_and_share_addresses(build, tmp_path, allocator, workers):
    """A leak then takes over the blocks that other sites freed unseen, and they look unchanged."""
    command = [built(build, "heap_workers.c", allocator), *workers.split()]
    with programs.waiting(command) as service:
        report = leaks(service.pid, tmp_path)
    assert growing(report) == {"authenticate"}


def test_sites_that_share_addresses_are_not_accused(build, tmp_path):
    command = [built(build, "heap_workers.c", "jemalloc"), "4", "64", "none", "0"]
    with programs.waiting(command) as service:
        report = leaks(service.pid, tmp_path)
    assert report["heap"]["samples"] and not growing(report)


@pytest.mark.parametrize("name", ["redis", "haproxy"])
def test_real_servers_do_not_leak(tmp_path, name):
    with servers.serving(name, tmp_path) as (pid, port), servers.loaded(name, port):
        report = leaks(pid, tmp_path)
    assert report["heap"]["samples"] > 5000 and not growing(report)


@pytest.mark.long
@pytest.mark.parametrize(("name", "sizes"), [("redis", (90, 130)), ("haproxy", (700, 1500))])
def test_a_leak_planted_in_a_real_server_is_found(build, tmp_path, name, sizes):
    env = os.environ | {
        "LD_PRELOAD": str(build("heap_drop_frees.c", "-shared", "-fPIC")),
        "DROP_FROM": str(sizes[0]),
        "DROP_TO": str(sizes[1]),
        "DROP_ONE_IN": "100",
    }
    with servers.serving(name, tmp_path, env) as (pid, port), servers.loaded(name, port):
        report = leaks(pid, tmp_path)
    sites = [site for site in report["heap"]["sites"] if site["function"] in growing(report)]
    assert sites
    for site in sites:
        assert any(sizes[0] <= bucket["below"] <= 2 * sizes[1] for bucket in site["sizes"])


@pytest.mark.long
@pytest.mark.parametrize("runtime", ["go", "java"])
def test_default_flags_leave_managed_programs_unharmed(tmp_path, runtime):
    """Both call the C allocator and map memory, from stacks and threads of their own making."""
    if runtime == "go":
        command = [build_go("debian", "mixed")]
    else:
        command = churn.java(tmp_path, ["-Xmx200m"], 20_000)
    profile = profiling.run(tmp_path / "r", command, flags=())
    report = profile.report
    print(profile.stderr)
    assert report["heap"]["allocator"] == "glibc" and not growing(report)
    assert not [notice for notice in report["notices"] if "failed" in notice or "are off" in notice]
    assert report["cpu"]["samples"] > 10
