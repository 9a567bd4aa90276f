"""CPUs that are offline, and CPUs that come and go during a run."""

import os
import shutil

import pytest

from tests import needs, profiling
from tests.integration.kernel import unfit
from tests.vm import guest

FLAGS = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "199"]
ONLINE = "/sys/devices/system/cpu/online"
IN_GUEST = """
export switch='echo $0 > /sys/devices/system/cpu/cpu$1/online'
sh -c "$switch" 0 2; sh -c "$switch" 0 3; cat /sys/devices/system/cpu/online
ebpfprof run --no-web -o /tmp/run "$@" -- sh -ec '
    for cpu in 0 1 4 5; do taskset -c $cpu $OUT/on$cpu 0.5; done
    sh -c "$switch" 1 2; sh -c "$switch" 0 5; sleep 5
    taskset -c 2 sh -c "$OUT/on2 0.5; true"
    sh -c "$switch" 1 5; sleep 5
    taskset -c 5 sh -c "$OUT/again5 0.5; true"'
cp /tmp/run $OUT
"""


def complete_seconds(profile, process):
    return profile.under(process, "_start", "main", "spin").total() / 1e9


def test_a_cpu_that_comes_online_is_sampled_and_its_processes_are_known(build, tmp_path):
    """The CPU is only hidden from the profiler, in a mount namespace."""
    if not {0, 1} <= os.sched_getaffinity(0):
        needs.lacking("two CPUs")
    (listed := tmp_path / "online").write_text("0\n")
    script = f"""
        printf 0-1 1<> {listed}; sleep 2.5
        taskset -c 1 sh -c 'for n in $(seq 20); do {build("shapes.c", "-g")} 0.03 callback; done'
    """
    hidden = unfit.after(f"mount --bind {listed} {ONLINE}")
    flags = [*FLAGS, "--hz", "1999"]
    profile = profiling.run(tmp_path / "run", ["sh", "-ec", script], flags, prefix=hidden)
    assert complete_seconds(profile, "shapes") == pytest.approx(0.6, rel=0.2)


@pytest.mark.long
@pytest.mark.timeout(700)
def test_the_online_cpus_are_sampled_on_linux_6_1(build, tmp_path):
    names = [*(f"on{cpu}" for cpu in (0, 1, 2, 4, 5)), "again5"]
    for name in names:
        shutil.copy(build("nested.c"), tmp_path / name)
    command = ["sh", "-ec", IN_GUEST, "-", *FLAGS]
    result = guest.run("6.1", command, out=tmp_path, cpus=6, timeout=600)
    assert result.status == 0 and result.stdout.startswith("0-1,4-5\n"), result.stderr
    profile = profiling.Profile(tmp_path / "run")
    found = {name: complete_seconds(profile, name) for name in names}
    print(found)
    # An emulated CPU misses timers while the others have their turns, so only a floor is sure.
    assert min(found.values()) > 0.25, found
