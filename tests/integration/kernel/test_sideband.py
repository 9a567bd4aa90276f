"""Whose forks and execs the collector hears of, and what the targets have to carry for that."""

import contextlib
import os
import subprocess
import sys
import time
from types import SimpleNamespace

import pytest

from ebpfprof.capture.budget import Budget
from ebpfprof.capture.collectors.forks import ProbedForks
from ebpfprof.capture.kernel import perf, sideband
from ebpfprof.capture.kernel.prices import PROBED_FORK_NS, SWITCH_NS
from ebpfprof.capture.kernel.sideband import Named, Sideband
from ebpfprof.capture.session.record import load_bpf
from ebpfprof.capture.settings import Settings
from ebpfprof.common.units import SECOND
from tests import needs, profiling
from tests.integration.heap.programs import patched
from tests.integration.probes.running import PIPES
from tests.unit.system.host import wait_for

NO_PROBES = ["--no-web", "--heap", "off", "--no-gc", "--unwind", "dwarf"]
NAPS = """
import os, sys, time
print(flush=True)
for _ in range(int(input())):
    time.sleep(2e-5)
print(flush=True)
input()
os.execv(sys.argv[1], sys.argv[1:])
"""


def napping(*then):
    """It switches as often as `nap` says. After one more line it execs `then`."""
    return profiling.started([sys.executable, "-IS", "-c", NAPS, *then], **PIPES)


def nap(target, times):
    print(times, file=target.stdin, flush=True)
    target.stdout.readline()


def has_events_on_threads(profiler):
    """On a host of up to 8 CPUs, their rings are the smaller ones."""
    with open(f"/proc/{profiler.pid}/maps") as maps:
        spans = [line.split()[0].split("-") for line in maps if "[perf_event]" in line]
    sizes = {int(end, 16) - int(start, 16) for start, end in spans}
    return min(sizes) < sideband._HOST_RING_BYTES


@pytest.mark.parametrize("host_wide", [False, True])
def test_nothing_is_lost_or_told_twice_when_the_cpus_take_over(host_wide):
    needs.root()
    with napping("/bin/true") as target:
        target.stdout.readline()  # Popen returns a moment before the kernel tells of the exec.
        news = Sideband(wakes_for_switches=True)
        news.follow([target.pid])
        nap(target, 3000)
        if host_wide:
            news.follow_all()
        target.communicate("\n")
    with subprocess.Popen(["true"]) as stranger:
        pass
    execs = [item.pid for item in news.read(time.monotonic_ns()) if isinstance(item, Named)]
    news.unfollow()
    assert (execs.count(target.pid), execs.count(stranger.pid)) == (1, news.host_wide)
    assert news.take_cost_ns() > 2000 * SWITCH_NS or os.cpu_count() > 16


def test_no_thread_keeps_an_event_once_the_cpus_have_taken_over(monkeypatch):
    """One would be enough to make the kernel look for events at every switch on the host."""
    needs.root()
    tids, open_event = {}, perf.open_event

    def noting(*kind, tid, **how):
        tids[fd := open_event(*kind, tid=tid, **how)] = tid
        return fd

    monkeypatch.setattr(perf, "open_event", noting)
    with napping("/bin/true") as target:
        news = Sideband()
        news.follow([target.pid])
        news.follow_all()
        news.read(time.monotonic_ns())
        kept = {tid for fd, tid in tids.items() if os.path.exists(f"/proc/self/fd/{fd}")}
        news.unfollow()
    assert kept == {perf.EVERY_PROCESS}


@pytest.mark.parametrize(("naps", "many"), [(0, 10**9), (20_000, 10**9), (0, 1)])
def test_events_leave_the_threads_only_where_switches_are_many(build, tmp_path, naps, many):
    """The target's own, or the host's. Either way, what it does next is followed."""
    code = f"from ebpfprof.capture.session import sideband_pacer as p; p._MANY_HOST_SWITCHES={many}"
    env, stay = patched(tmp_path, code), not naps and many > 1
    with napping(build("nested.c"), 0.5) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "run", target.pid, flags=NO_PROBES, env=env) as profile:
            nap(target, naps)
            if os.cpu_count() <= 8:
                wait_for(lambda: has_events_on_threads(profile.process) == stay)
            target.communicate("\n")
    assert profile.under("nested", "_start", "main", "spin").total() > 0.4e9
    assert profile.report["profiler"]["run_overhead.tracking"] > 0


def test_swapped_libraries_keep_their_names_when_news_wakes_nobody(build, tmp_path):
    libraries = [
        build("plugin.c", "-shared", "-fPIC", f"-DNAME={name}", f"-DFRAME={frame}")
        for name, frame in (("alpha", 200), ("omega", 3000))
    ]
    with napping(build("plugin_host.c"), 0.004, 200, *libraries) as target:
        target.stdout.readline()
        flags = [*NO_PROBES, "--hz", "299"]
        with profiling.attached(tmp_path / "run", target.pid, flags=flags) as profile:
            nap(target, 5000)
            target.communicate("\n")
    assert profile.under("alpha") == profile.under("_start", "use_first", "work", "alpha")
    assert profile.under("omega") == profile.under("_start", "use_second", "work", "omega")
    assert profile.under("alpha") and profile.under("omega")


def test_short_processes_of_a_swarm_have_their_stacks(build, tmp_path):
    loop = f"for i in $(seq 300); do {build('shapes.c', '-g')} 0.005 callback; done"
    profile = profiling.run(tmp_path / "run", ["sh", "-c", loop], NO_PROBES[1:])
    assert profile.complete >= 0.98
    spinning = profile.under("shapes", "_start", "compare", "spin").total()
    assert spinning / 1e9 == pytest.approx(1.5, rel=0.25)


@pytest.mark.parametrize(("shell", "copies"), [("bash", 200), ("dash", 0)])
def test_the_forks_of_a_probed_process_are_charged_but_not_its_vforks(shell, copies):
    needs.root()
    script = "echo; read _; i=0; while [ $i -lt 200 ]; do /bin/true; i=$((i + 1)); done"
    budget = Budget(0.03)
    with (
        profiling.started([needs.tool(shell), "-c", script], **PIPES) as target,
        contextlib.closing(load_bpf(Settings())) as bpf,
    ):
        target.stdout.readline()
        bpf.core.programs["learn_namespace"].run()
        bpf.core.maps["processes"].put(target.pid, {"born": time.monotonic_ns()})
        hook = bpf.core.programs["follow_fork"].attach_to_tracepoint("sched_process_fork")
        arming = SimpleNamespace(probed={target.pid})
        forks = ProbedForks(SimpleNamespace(bpf=bpf, budget=budget, arming=arming))
        forks.note_probed()
        target.communicate("\n")
        os.close(hook)
        forks.pay()
    budget.advance(SECOND + copies * PROBED_FORK_NS)
    assert budget.spent_in_all.get("forks", 0) == pytest.approx(copies * PROBED_FORK_NS / SECOND)


def test_a_storm_of_threads_is_charged_and_keeps_its_samples(build, tmp_path):
    command = [build("lifecycle.c"), "0.00001", "brief", "12000"]
    profile = profiling.run(tmp_path / "run", command, NO_PROBES[1:])
    assert profile.report["profiler"]["run_overhead.forks"] > 0
    assert profile.report["profiler"]["hz"] == 99
