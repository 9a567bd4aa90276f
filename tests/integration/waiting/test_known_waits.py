"""Each figure against the program's own clocks and counters."""

import re
import time

import pytest

from tests import needs, profiling
from tests.integration.waiting.scenes import PIPES, attach, built, near, summed, table, weight

KNOWN = "napper contender contender idle deadlocked deadlocked"
WORKING = f"{KNOWN} computer"
"""A budget is a share of CPU time, and the others use next to none."""
VARIANTS = "writer reader variants canceller"
SECONDS = 3
UNLIMITED = ["--off-cpu", "--locks", "--no-gc", "--heap", "exact", "--calls", "update_account"]


@pytest.fixture(scope="module")
def unlimited(build, tmp_path_factory):
    path = tmp_path_factory.mktemp("unlimited") / "out"
    return attach(path, built(build), SECONDS, f"{KNOWN} {VARIANTS}", UNLIMITED)


@pytest.fixture(scope="module")
def budgeted(build, tmp_path_factory):
    """A virtual CPU can lose the default budget of all this run within a few probes."""
    path = tmp_path_factory.mktemp("budgeted") / "out"
    flags = ["--off-cpu", "--locks", "--max-overhead", "30"]
    return attach(path, built(build), SECONDS, WORKING, flags)


@pytest.fixture(scope="module")
def by_default(build, tmp_path_factory):
    path = tmp_path_factory.mktemp("by_default") / "out"
    return attach(path, built(build), SECONDS, WORKING, ["--off-cpu", "--locks"])


@pytest.fixture(
    params=["unlimited", "budgeted", pytest.param("by_default", marks=pytest.mark.long)]
)
def profile(request):
    return request.getfixturevalue(request.param)


def test_sleeps_and_a_contended_lock(profile):
    blocked, truth = profile.folded(profile="offcpu"), profile.truth
    assert weight(blocked, "napper", "nap_briefly") == near(truth["short_naps"])
    assert weight(blocked, "napper", "nap_at_length") == near(truth["long_nap"])
    waited, held = (profile.folded(profile=name) for name in ("lock_wait", "lock_held"))
    assert weight(waited, "contender", "update_account") == near(truth["lock_wait"])
    assert weight(held, "contender", "update_account") == near(truth["lock_held"])
    assert_ends_in_the_scheduler(blocked)


def assert_ends_in_the_scheduler(blocked):
    leaves = {stack[-1] for stack in profiling.under(blocked, "nap_briefly")}
    assert leaves
    assert all(re.fullmatch(r".*(schedule|nanosleep).*_\[k\]", leaf) for leaf in leaves), leaves


@pytest.mark.long
def test_another_tracer_adds_no_frames(build, tmp_path):
    """With a second program on the tracepoint, the kernel calls both through one more function."""
    flags = [*profiling.CPU_ONLY, "--no-web", "--off-cpu", "--max-overhead", "off"]
    with profiling.started([built(build), 1000, "napper"], **PIPES) as target:
        target.stdout.readline()
        target.stdin.close()
        with (
            profiling.attached(tmp_path / "first", target.pid, flags=flags) as first,
            profiling.attached(tmp_path / "second", target.pid, flags=flags),
        ):
            time.sleep(1)
    assert_ends_in_the_scheduler(first.folded(profile="offcpu"))


def test_the_threads_table(profile):
    rows, truth = table(profile, "threads"), profile.truth
    assert summed(rows, "napper", "offcpu_ns") == near(truth["short_naps"] + truth["long_nap"])
    assert summed(rows, "napper", "wakeups") == near(truth["nap_wakeups"])
    assert summed(rows, "contender", "lock_wait_ns") == near(truth["lock_wait"])
    assert summed(rows, "contender", "lock_held_ns") == near(truth["lock_held"])
    (napper,) = (row for row in rows if row["thread"] == "napper")
    assert 0 < napper["runqueue_mean_ns"] <= napper["runqueue_max_ns"] <= napper["runqueue_ns"]


def test_threads_that_were_asleep_before_and_never_wake(profile):
    report = profile.report
    idle = weight(profile.folded(profile="offcpu"), "start_thread", "idle")
    assert 0.95 * SECONDS < idle / 1e9 <= report["duration_s"]
    waited = profile.folded(profile="lock_wait")
    assert weight(waited, "start_thread", "deadlocked") == near(2 * idle)
    assert not weight(waited, "idle") and not weight(waited, "main")
    worst = report["findings"][0]
    assert "deadlock?" in worst["text"]
    assert (worst["profile"], worst["function"]) == ("lock_wait", "deadlocked")
    assert re.search(r"^WAITS .* blocked", profile.stdout, re.MULTILINE)


def test_a_long_wait_is_spread_over_its_time(budgeted):
    start = round(budgeted.report["duration_s"] / 2, 1)
    stacks = budgeted.folded("--from", start, "--to", start + 0.5, profile="offcpu")
    assert weight(stacks, "idle") == near(0.5e9)


def test_every_way_to_hold_a_lock(unlimited):
    held, waited = (unlimited.folded(profile=name) for name in ("lock_held", "lock_wait"))
    truth = unlimited.truth
    for function, figure in {
        "write_table": "write_held",
        "read_table": "read_held",
        "hold_recursively": "recursive_held",
        "hold_by_trying": "try_held",
        "hold_with_timeout": "timed_held",
        "hold_around_cond": "around_cond_held",
    }.items():
        assert weight(held, function) == near(truth[figure]), function
    assert not weight(held, "fail_to_lock")
    assert weight(waited, "writer") + weight(waited, "reader") == near(truth["rwlock_wait"])
    assert truth["cond_wait"] and not weight(waited, "hold_around_cond")
    assert truth["cancelled"] == 1


def test_allocations_under_a_lock(unlimited):
    expected = {"allocate_inside": 1, "allocate_both": 0.25, "allocate_outside": 0}
    sites = {site["function"]: site for site in unlimited.report["locks"]["allocations"]}
    callers = {row["caller"].split()[0]: row for row in table(unlimited, "callers")}
    for function, share in expected.items():
        assert sites[function]["under_lock_share"] == callers[function]["under_lock_share"] == share
    assert sites["allocate_inside"]["under_lock"] == unlimited.truth["lock_calls"]
    assert callers["[other]"]["under_lock_share"] is None


def test_lock_times_per_call(unlimited):
    rows, truth = unlimited.report["calls"], unlimited.truth
    assert sum(row["calls"] for row in rows) == truth["lock_calls"]
    for figure in ("lock_wait", "lock_held"):
        assert sum(row["calls"] * row[f"{figure}_ns_per_call"] for row in rows) == near(
            truth[figure]
        )


def test_the_run_queue_and_the_allocator(build, tmp_path):
    flags = [*profiling.CPU_ONLY, "--off-cpu", "--hz", "1999", "--calls", "handle_batch"]
    flags += ["--max-overhead", "off"]
    profile = attach(tmp_path / "out", built(build), 1, "crowd crowd batcher", flags)
    rows, truth = table(profile, "threads"), profile.truth
    assert weight(profile.folded(profile="runqueue"), "crowd") == near(truth["crowd_waited"])
    assert summed(rows, "crowd", "offcpu_ns") < 0.1 * truth["crowd_waited"]
    assert summed(rows, "batcher", "allocator_ns") == near(truth["allocating"])
    (calls,) = profile.report["calls"]
    assert calls["allocator_ns_per_call"] == near(truth["allocating"] / truth["batches"])
    assert calls["lock_held_ns_per_call"] is None and "lock_held_ns" not in rows[0]


def test_totals_add_up_when_the_budget_is_short(build, tmp_path):
    flags = ["--off-cpu", "--locks", "--heap", "off", "--max-overhead", "0.5"]
    profile = attach(tmp_path / "out", built(build), 2, "ping pong hammer idle", flags)
    rows, truth, notices = table(profile, "threads"), profile.truth, profile.report["notices"]
    assert any("switch too often" in notice for notice in notices)
    assert profile.report["locks"]["coverage"] < 0.9
    threads = ("ping", "pong", "hammer")
    waited = sum(summed(rows, t, part) for t in threads for part in ("offcpu_ns", "runqueue_ns"))
    assert waited + truth["cpu"] == near(len(threads) * 2e9)
    assert 0.95 * 2 < summed(rows, "idle", "offcpu_ns") / 1e9 <= profile.report["duration_s"]


@pytest.mark.long
@pytest.mark.parametrize("flags", [[], ["-static"]])
def test_musl(build, tmp_path, flags):
    program = built(build, *flags, compiler=needs.tool("musl-gcc"))
    profile = attach(tmp_path / "out", program, SECONDS, "contender contender variants", UNLIMITED)
    held, waited = (profile.folded(profile=name) for name in ("lock_held", "lock_wait"))
    truth = profile.truth
    assert waited.total() == near(truth["lock_wait"])
    kinds = ("lock", "recursive", "try", "timed", "around_cond")
    assert held.total() == near(sum(truth[f"{kind}_held"] for kind in kinds))
