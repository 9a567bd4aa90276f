"""Probes that stay armed see every call, of the target alone, by each way of attaching."""

import time
from operator import itemgetter

import pytest

from ebpfprof.capture.kernel.tracefs import Tracefs
from ebpfprof.capture.probes.probe import HitCosts
from tests import needs
from tests.integration.probes.running import NO_BUDGET, OPEN, tallying, target, tell
from tests.integration.probes.soak import changed_code, eventually_empty
from tests.profiling import under
from tests.unit.system.host import proc

IMAGE_OF = itemgetter("pid", "image")
CALLS = 24
SUM = CALLS * (CALLS - 1) // 2
PROBES = [
    *("pushed", "pushed:return", "moved", "stepped", "forked:exit", "probed:mark:usdt"),
    "malloc",
]


@pytest.mark.parametrize(
    ("way", "flags"), [("", []), ("kept", ["-no-pie"]), ("pmu", ["-static", "-w"])]
)
def test_a_command_is_probed_from_its_first_instruction(build, tmp_path, way, flags):
    program = build("probed.c", "-pthread", *flags)
    words = [*NO_BUDGET, "--", program, "count", CALLS]
    with tallying(tmp_path, "run", *words, way=way, probes=PROBES, stacks=True) as profile:
        profile.finish()
    hits = {name: phases[OPEN] for name, phases in profile.seen["hits"].items()}
    sums = profile.seen["sums"]
    assert hits.pop("malloc") >= CALLS
    assert hits == dict.fromkeys(PROBES[:6], CALLS) | {"stepped": CALLS * 3 // 2}
    assert sums["pushed"][:2] == [SUM, CALLS]
    assert sums["pushed:return"][0] == SUM + CALLS
    assert sums["moved"][:2] == [SUM, 2 * CALLS]
    assert sums["probed:mark:usdt"] == [SUM, 2**64 - 2 * CALLS, 9 * CALLS, 2**64 - 5 * CALLS]

    stacks = profile.folded(profile="alloc_objects")
    assert not under(stacks, "[truncated]") and not under(stacks, "[lost]")
    assert under(stacks, "main", "outer", "moved").total() == CALLS
    returns = sum(count for stack, count in stacks.items() if stack[-1] == "outer")
    assert returns == CALLS


def test_a_semaphore_that_lld_maps_twice_is_raised_once_the_loader_is_done(build, tmp_path):
    words = [*NO_BUDGET, "--", build("probed.c", "-pthread", "-fuse-ld=lld"), "heir", CALLS]
    with tallying(tmp_path, "run", *words, probes=["probed:mark:usdt"]) as profile:
        profile.until(lambda seen: seen["windows"])
        profile.process.stdin.write("\n\n")
        profile.process.stdin.flush()
        profile.finish()
    assert profile.seen["hits"]["probed:mark:usdt"][OPEN] == CALLS


def test_probes_follow_fork_exec_and_dlopen(build, tmp_path):
    words = [*NO_BUDGET, "--", build("probed.c", "-pthread"), "family", CALLS]
    with tallying(tmp_path, "run", *words, probes=["pushed", "inflateEnd"]) as profile:
        for _ in ("parent", "child", "after exec", "after dlopen"):
            pid = int(profile.process.stdout.readline())
            opened = "libz" in proc(pid, "maps")
            profile.until(lambda _, p=pid, o=opened: len(changed_code(p)) == 1 + o)
            # After the exec, the windows of the program before it have the same pid.
            image = pid, proc(pid, "comm").strip()
            profile.until(lambda seen, image=image: image in map(IMAGE_OF, seen["windows"]))
            tell(profile.process)
        profile.finish()
    assert profile.seen["hits"]["pushed"][OPEN] == 3 * CALLS
    assert profile.seen["hits"]["inflateEnd"][OPEN] == CALLS


def test_a_bystander_gets_no_breakpoint_and_kill_leaves_none(build, tmp_path):
    program, before = build("probed.c", "-pthread"), Tracefs().defined()
    with target(program, "slow", 1000) as probed, target(program, "slow", 1000) as bystander:
        with tallying(tmp_path, "attach", probed.pid, *NO_BUDGET, way="kept", probes=PROBES) as run:
            assert len(changed_code(probed.pid)) == 2
            assert not changed_code(bystander.pid)
            ours = Tracefs().defined() - before
            run.process.kill()
        eventually_empty(lambda: changed_code(probed.pid))
    assert ours
    eventually_empty(lambda: ours & Tracefs().defined())


@pytest.mark.parametrize("kind", ["orphan", "jailed"])
def test_a_target_without_main_thread_or_under_seccomp_is_seen_and_unharmed(build, tmp_path, kind):
    with (
        target(build("probed.c", "-pthread"), kind, 1) as probed,
        tallying(tmp_path, "attach", probed.pid, probes=["pushed", "pushed:return"]) as profile,
    ):
        seen = profile.until(lambda s: s["reasons"] or any(w["hits"] for w in s["windows"]))
        profile.end()
    assert HitCosts(**seen["costs"]) != HitCosts(), "collectors never heard of the calibration"
    if seen["hazard"]:
        assert "seccomp" in seen["reasons"][0]
    else:
        assert profile.seen["hits"]["pushed:return"][OPEN] > 0


def test_probes_outlast_the_main_thread_and_another_profiler(build, tmp_path):
    """Once the main thread has gone, the kernel drops its links' breakpoints at the next close."""
    program, other = build("probed.c", "-pthread"), tmp_path / "other"
    other.mkdir()
    with (
        target(program, "leave", 1) as probed,
        tallying(tmp_path, "attach", probed.pid, *NO_BUDGET, probes=["pushed"]) as profile,
    ):
        tell(probed)
        profile.until(lambda _: "zombie" in proc(probed.pid, "status"))
        with tallying(other, "run", *NO_BUDGET, "--", program, "count", 1, probes=["pushed"]) as it:
            it.finish()
        closed = time.monotonic_ns()
        profile.until(
            lambda seen: any(
                w["pid"] == probed.pid and w["start"] > closed and w["hits"]
                for w in seen["windows"]
            )
        )
        profile.end()
    assert not profile.seen["reasons"]


def test_cpu_samples_in_the_kernels_handlers_have_whole_stacks(build, tmp_path):
    needs.root()
    probes = ["outer", "outer:return", "pushed", "pushed:return", "stepped", "moved:exit", "free"]
    words = [*NO_BUDGET, "--hz", 3000, "--unwind", "dwarf", "--", build("probed.c", "-pthread")]
    with tallying(tmp_path, "run", *words, "count", 30_000, probes=probes) as profile:
        profile.finish()
    assert profile.report["cpu"]["samples"] > 300
    # For a moment of each return probe the return address is nowhere but in a kernel register.
    # That is 1% of the samples here, which leaves 4 sigma for 500 of them.
    assert profile.complete > 0.96, under(profile.stacks, "[truncated]").most_common(5)
    for stack in profile.under("pushed") + profile.under("stepped"):
        assert "[truncated]" in stack or under({stack: 1}, "main", "outer"), stack
    assert profile.share("main", "outer") > 0.8
