"""The heap's probes beside the CPU sampler, and on a kernel where return probes kill."""

from tests import profiling
from tests.heap import programs

# The trial's process dies at its return probe, as on Linux 6.11 to 6.12.13.
DEADLY_RETURNS = """
import subprocess
from ebpfprof.probes import trial, ways
class Subject(subprocess.Popen):
    def communicate(self, asked, timeout):
        return super().communicate(b"".join(asked.splitlines(True)[:-1]), timeout)
trial.subprocess = type("subprocess", (), vars(subprocess) | {"Popen": Subject})
def group(*arguments, make=ways.Group.__init__, **named):
    make(*arguments, **named)
    with open(LOG, "a") as log:
        print(arguments[0].returning, file=log)
ways.Group.__init__ = group
"""


def test_cpu_samples_have_whole_stacks_while_the_heap_is_probed(build, tmp_path):
    command = [programs.built(build, "heap_ledger.c"), 100_000, "pairs"]
    flags = [*programs.EXACT, "--hz", "4999", "--unwind", "dwarf", "--max-overhead", "off"]
    profile, ledger = programs.profiled(tmp_path, command, flags)
    programs.assert_exact(profile, ledger)
    print(profile.report["cpu"]["samples"], profile.complete)
    assert profile.report["cpu"]["samples"] > 300
    # As in tests/probes/test_attaching.py, a return probe hides its caller for a moment.
    assert profile.complete > 0.96
    assert profile.share("_start", "main", "act") > 0.9


def test_where_return_probes_kill_under_seccomp_none_is_placed(build, tmp_path):
    log = tmp_path / "groups"
    env = programs.patched(tmp_path, f"LOG = {str(log)!r}{DEADLY_RETURNS}")
    with (
        programs.waiting([programs.built(build, "heap_ledger.c"), 300, "seccomp", "pairs"]) as jail,
        profiling.attached(tmp_path / "r", jail.pid, flags=programs.EXACT, env=env) as profile,
    ):
        programs.go(jail)
        ledger = programs.read_ledger(jail)
    programs.assert_exact(profile, ledger)
    returning = log.read_text().split()
    assert returning.count("True") == 1, "only the trial's"
    assert len(returning) > 2
