"""The heap's probes beside the CPU sampler."""

from tests.integration.heap import programs


def test_cpu_samples_have_whole_stacks_while_the_heap_is_probed(build, tmp_path):
    command = [programs.built(build, "heap_ledger.c"), 100_000, "pairs"]
    flags = [*programs.EXACT, "--hz", "4999", "--unwind", "dwarf", "--max-overhead", "off"]
    profile, ledger = programs.profiled(tmp_path, command, flags)
    programs.assert_exact(profile, ledger)
    print(profile.report["cpu"]["samples"], profile.complete)
    assert profile.report["cpu"]["samples"] > 300
    assert profile.complete > 0.99
    assert profile.share("_start", "main", "act") > 0.9
