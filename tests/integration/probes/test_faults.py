"""The page_faults profile, against the kernel's own count."""

import contextlib
import os
import sys
import time

import pytest

from ebpfprof.capture.kernel import perf
from ebpfprof.capture.process import procfs
from tests.integration.probes.running import PIPES, tell
from tests.profiling import attached, run, started, under
from tests.unit.system.host import Cgroup

SHORT_THREADS = """
import mmap, threading
def touch():
    mmap.mmap(-1, 100 * 4096)[::4096] = bytes(100)
    sum(range(300_000))
print(flush=True)
input()
for _ in range(200):
    (thread := threading.Thread(target=touch)).start()
    thread.join()
"""


def profile_faults(build, tmp_path, rounds, *flags):
    with started([build("faulting.c"), rounds], **PIPES) as program:
        program.stdout.readline()
        with attached(tmp_path / "faults", program.pid, flags=["--no-web", *flags]) as profile:
            tell(program)
            counts = [int(word) for word in program.communicate()[0].split()]
    return profile, profile.folded(profile="page_faults"), *counts


def test_without_a_budget_every_fault_has_its_stack(build, tmp_path):
    profile, stacks, counted, in_huge = profile_faults(build, tmp_path, 20, "--max-overhead", "off")
    # It takes a few more while it prints and exits, and the kernel takes some to set breakpoints.
    assert 0 <= stacks.total() - counted < 40
    assert under(stacks, "main", "much").total() == pytest.approx(20 * 300, abs=5)
    assert under(stacks, "main", "little").total() == pytest.approx(20 * 100, abs=5)
    assert under(stacks, "main", "huge").total() == pytest.approx(in_huge, abs=2)
    assert under(stacks, "[skipped]").total() == pytest.approx(1512, abs=20)
    assert profile.report["page_faults"]["count"] == stacks.total()


def test_under_the_budget_the_total_is_still_the_kernels(build, tmp_path):
    profile, stacks, counted, _ = profile_faults(build, tmp_path, "3s")
    assert 0 <= stacks.total() - counted < 40
    much, little = (under(stacks, "main", name).total() for name in ("much", "little"))
    assert much + little > 0.85 * counted
    assert much / (much + little) == pytest.approx(0.75, abs=0.1)
    assert profile.report["profiler"]["bpf_seconds"] < 0.1 * profile.report["cpu"]["seconds"]
    assert "much <- main" in profile.stdout.partition("FAULTS")[2]


def perf_events(profiler):
    folder = f"/proc/{profiler.pid}/fd"
    links = []
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):
            links.append(os.readlink(f"{folder}/{name}"))
    return links.count("anon_inode:[perf_event]")


def test_events_are_open_only_while_the_target_faults(build, tmp_path):
    """It has no allocator to probe, so all other perf events of the profiler's stay."""
    with started([build("faulting.c", "-static", "-s"), "1s"], **PIPES) as program:
        program.stdout.readline()
        with attached(tmp_path / "faults", program.pid, flags=["--no-web"]) as profile:
            cpus = len(perf.online_cpus())
            # For each CPU the sampler, a ring, its mapping, and the event that writes to it.
            for _ in range(15):
                assert perf_events(profile.process) == 4 * cpus
                time.sleep(0.1)
            counted = int(program.communicate("\n")[0].split()[0])
    faults = profile.report["page_faults"]
    assert 0 <= faults["count"] - counted < 40
    assert faults["skipped"] < 0.5 * counted


def test_the_total_holds_for_a_target_that_outlives_the_run(build, tmp_path):
    with started([build("faulting.c"), "0.5s", "stay"], **PIPES) as program:
        program.stdout.readline()
        with attached(tmp_path / "faults", program.pid, flags=["--no-web"]) as profile:
            tell(program)
            counted = int(program.stdout.readline().split()[0])
    assert 0 <= profile.report["page_faults"]["count"] - counted < 40


def test_the_total_holds_for_a_swarm_of_short_processes(tmp_path):
    script = "echo; read _; for i in $(seq 600); do /bin/true; done; echo; read _"
    with started(["sh", "-c", script], **PIPES) as shell:
        shell.stdout.readline()
        with attached(tmp_path / "faults", shell.pid, flags=["--no-web"]) as profile:
            before = faults_with_children(shell.pid)
            tell(shell)
            shell.stdout.readline()
            counted = faults_with_children(shell.pid) - before
    assert profile.report["page_faults"]["count"] == pytest.approx(counted, rel=0.02)


def test_short_threads_get_stacks(tmp_path):
    with started([sys.executable, "-IS", "-c", SHORT_THREADS], **PIPES) as program:
        program.stdout.readline()
        with attached(tmp_path / "faults", program.pid, flags=["--no-web", "--no-gc"]) as profile:
            program.communicate("\n")
    stacks = profile.folded(profile="page_faults")
    assert stacks.total() > 200 * 100
    assert under(stacks, "touch").total() > 0.5 * (stacks - under(stacks, "[skipped]")).total() > 0


def faults_with_children(pid):
    return sum(map(int, procfs.read(pid, "stat").rpartition(")")[2].split()[7:11]))


def test_a_system_wide_run_counts_its_cgroup_alone(build, tmp_path):
    program = build("faulting.c")
    with (
        Cgroup() as cgroup,
        started([program, "2s"], **PIPES) as inside,
        started([build("faulting.c", name="outsider"), "2s"], **PIPES) as outside,
    ):
        inside.stdout.readline()
        (cgroup.path / "cgroup.procs").write_text(str(inside.pid))
        flags = ["--no-web", "--heap", "sampled", "--cgroup", cgroup.path]
        with attached(tmp_path / "faults", flags=flags, command="system") as profile:
            tell(outside)
            counted = int(inside.communicate("\n")[0].split()[0])
    stacks = profile.folded(profile="page_faults")
    assert not under(stacks, "outsider")
    assert 0.9 * counted < stacks.total() < counted + 40
    much, little = (under(stacks, "main", name).total() for name in ("much", "little"))
    assert much / (much + little) == pytest.approx(0.75, abs=0.15)


def test_heap_off_turns_it_off(tmp_path):
    assert run(tmp_path / "none", ["true"]).report["page_faults"] is None
