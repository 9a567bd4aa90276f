"""The page_faults profile, against the kernel's own count."""

import pytest

from tests.probes.running import PIPES, tell
from tests.profiling import attached, run, started, under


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
    profile, stacks, counted, _ = profile_faults(build, tmp_path, 1200)
    assert 0 <= stacks.total() - counted < 40
    much, little = (under(stacks, "main", name).total() for name in ("much", "little"))
    assert much + little > 0.85 * counted
    assert much / (much + little) == pytest.approx(0.75, abs=0.1)
    assert profile.report["profiler"]["bpf_seconds"] < 0.1 * profile.report["cpu"]["seconds"]
    assert "much <- main" in profile.stdout.partition("FAULTS")[2]


def test_heap_off_turns_it_off(tmp_path):
    assert run(tmp_path / "none", ["true"]).report["page_faults"] is None
