"""A wait for the GIL or the GVL is called that, and no other wait is."""

import pytest

from tests import profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import PYTHONS, RUBIES, python, ruby, stripped_python
from tests.integration.waiting.scenes import near

LONG = pytest.mark.long

OWN_GIL = '''
try:
    import _interpreters as interpreters
except ImportError:
    import _xxsubinterpreters as interpreters
print(flush=True), input()
interpreters.run_string(interpreters.create(), """
import threading, time
def compete():
    end = time.thread_time() + 0.2
    while time.thread_time() < end: sum(range(3000))
thread = threading.Thread(target=compete)
thread.start(), compete(), thread.join()
""")
'''


def observe(folder, command, *flags):
    return scenes.once_attached(folder / "profile", command, [*profiling.CPU_ONLY, *flags])


def check(profile, frame, others):
    blocked = profile.folded(profile="offcpu")
    competing = profiling.under(blocked, "compete", frame).total()
    assert competing == near(int(profile.stdout))
    assert (
        profiling.under(profile.folded(profile="lock_wait"), "compete", frame).total() >= competing
    )
    for other in others:
        assert profiling.under(blocked, other) and not profiling.under(blocked, other, frame)
    for section, name in (("waiting", "offcpu"), ("locks", "lock_wait")):
        sites = {site["function"]: site for site in profile.report[section][name]["sites"]}
        assert sites[frame]["total_ns"] >= competing and sites[frame]["call"] is None
    sentences = [finding["text"] for finding in profile.report["findings"]]
    assert [sentence for sentence in sentences if f"for the {frame[1:-1]}, and ran" in sentence]


@pytest.mark.parametrize(
    "minor", [m if m in (11, 14) else pytest.param(m, marks=LONG) for m in PYTHONS]
)
def test_the_gil(tmp_path, minor):
    command = [stripped_python(minor, tmp_path), "-S", PROGRAMS / "global_lock.py"]
    profile = observe(tmp_path, command, "--off-cpu")
    check(profile, "[GIL]", ["want_lock", "want_mutex", "nap"])
    waits = profile.folded(profile="lock_wait")
    assert profiling.under(waits, "want_mutex") and not profiling.under(waits, "want_lock")
    on_condition = profiling.under(waits, "compete", "pthread_cond_timedwait")
    assert on_condition == profiling.under(on_condition, "[GIL]", "pthread_cond_timedwait")
    assert profile.report["locks"]["longest"]["ongoing"]
    assert " the GIL\n" in profiling.ebpfprof("report", profile.path).stdout


@pytest.mark.parametrize("version", RUBIES)
def test_the_gvl(tmp_path, version):
    command = [ruby(version), "--disable-gems", PROGRAMS / "global_lock.rb"]
    check(observe(tmp_path, command, "--off-cpu"), "[GVL]", ["want_lock", "nap"])


@pytest.mark.parametrize("budget", ["off", "5"])
def test_the_mutexes_within_the_gil_are_no_locks_of_the_program(tmp_path, budget):
    command = [python(11), "-S", PROGRAMS / "global_lock.py"]
    profile = observe(tmp_path, command, "--locks", "--max-overhead", budget)
    waits = profiling.under(profile.folded(profile="lock_wait"), "compete")
    assert profiling.under(waits, "[GIL]").total() > 0.99 * waits.total() > 0
    assert not profiling.under(profile.folded(profile="lock_held"), "compete")


@pytest.mark.parametrize("minor", [pytest.param(12, marks=LONG), pytest.param(13, marks=LONG), 14])
def test_a_subinterpreters_own_gil(tmp_path, minor):
    profile = observe(tmp_path, [stripped_python(minor, tmp_path), "-Sc", OWN_GIL], "--off-cpu")
    blocked = profiling.under(profile.folded(profile="offcpu"), "compete")
    assert profiling.under(blocked, "[GIL]").total() > 0.99 * blocked.total() > 0
    # The main thread has called from one interpreter into the other.
    assert {stack.count("<module>") for stack in profile.under("<module>", "compete")} == {2}
