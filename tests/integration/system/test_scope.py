"""Who is profiled, against the kernel's own account."""

import math
from collections import Counter

import pytest

from tests import needs, profiling
from tests.unit.system.host import CONTAINER, daemon, metrics, proc, wait_for
from tests.vm import guest

CPU_ONLY = ["--no-gc", "--max-overhead", "off"]


def cpu_ns(pid):
    return int(proc(pid, "schedstat").split()[0])


@pytest.mark.parametrize(
    ("hz", "cpu_seconds"), [(499, 8), pytest.param(19, 120, marks=pytest.mark.long)]
)
@pytest.mark.timeout(600)
def test_200_mixed_processes(tmp_path, cgroup, tenants, hz, cpu_seconds):
    cgroup.populate(tenants, rest_ms=1500)
    cgroup.freeze(True)
    stranger = tmp_path / "stranger"
    stranger.symlink_to(tenants / "plain")
    with (
        profiling.started([stranger, 2, 20]),
        daemon(tmp_path / "out", cgroup, "--hz", str(hz), *CPU_ONLY) as profile,
    ):
        before, each_before = cgroup.cpu_ns(), {c.pid: cpu_ns(c.pid) for c in cgroup.children}
        cgroup.freeze(False)
        wait_for(lambda: cgroup.cpu_ns() > before + cpu_seconds * 1e9, 500)
        cgroup.freeze(True)
        total = cgroup.cpu_ns() - before
        each = {pid: cpu_ns(pid) - earlier for pid, earlier in each_before.items()}

    print(f"complete {profile.complete:.4f}, of the kernel's {profile.stacks.total() / total:.4f}")
    assert profile.complete >= 0.99, profile.report["cpu"]
    assert profile.stacks.total() == pytest.approx(total, rel=0.03)
    processes, measured, period = profile.report["processes"], Counter(), 1e9 / hz
    for process in processes:
        measured[process["pid"]] += process["cpu_ns"]
        assert process["labels"]["cgroup"].startswith(f"/{cgroup.path.name}/"), process
    assert "stranger" not in {process["name"] for process in processes}
    for pid, truth in each.items():
        expected = truth / period
        assert abs(measured[pid] / period - expected) <= 5 * math.sqrt(expected) + 3

    contained = [p for p in processes if p["labels"].get("container") == CONTAINER]
    assert len(contained) == 40
    assert contained[0]["labels"]["unit"] == f"docker-{CONTAINER}.scope"
    hot = profile.under("main", "contained_work").total()
    assert hot == pytest.approx(sum(p["cpu_ns"] for p in contained), rel=0.05)


def test_processes_move_in_and_out_and_idle_ones_cost_nothing(tmp_path, cgroup, tenants):
    idle = cgroup.start("sleep", "1d")
    wait_for(lambda: "(sleep) S" in proc(idle.pid, "stat"))
    with (
        profiling.started([tenants / "plain", 1e9, 0]) as mover,
        daemon(tmp_path / "out", cgroup, "--hz", "499", *CPU_ONLY) as profile,
    ):

        def run_for(seconds):
            start = cpu_ns(mover.pid)
            wait_for(lambda: cpu_ns(mover.pid) > start + seconds * 1e9)

        home = cgroup.mount / proc(mover.pid, "cgroup").rpartition("0::/")[2].strip()
        run_for(0.5)
        (cgroup.path / "cgroup.procs").write_text(str(mover.pid))
        run_for(1)
        (home / "cgroup.procs").write_text(str(mover.pid))
        run_for(0.5)
        inside = cgroup.cpu_ns()
        assert wait_for(lambda: metrics(profile.url)["ebpfprof_target_processes"]) == 1
    assert profile.under("plain_work").total() == pytest.approx(inside, rel=0.15)
    assert [process["pid"] for process in profile.report["processes"]] == [mover.pid]


def test_a_pid_namespace_and_its_later_short_processes(tmp_path, tenants):
    needs.root()
    script = f"""
        mkfifo {tmp_path}/told
        "$@" 2>{tmp_path}/told >/dev/null & daemon=$!
        exec 3<{tmp_path}/told; read banner <&3
        for n in $(seq 30); do {tenants}/contained 50 0; done
        kill $daemon; wait $daemon
    """
    prefix = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script, "-"]
    with profiling.started([tenants / "plain", 2, 5]):
        flags = ["-o", tmp_path / "out", "--no-web", "--hz", "499", *CPU_ONLY]
        profiling.ebpfprof("system", *flags, prefix=prefix)
    profile = profiling.Profile(tmp_path / "out")
    assert not profile.under("plain_work")
    assert profile.under("contained", "main", "contained_work").total() == pytest.approx(
        1.5e9, rel=0.15
    )
    assert max(process["pid"] for process in profile.report["processes"]) < 100


ONLY_V1 = """
umount /sys/fs/cgroup
mount -t cgroup -o pids none /sys/fs/cgroup
mkfifo /tmp/told
ebpfprof system --no-web --no-gc --max-overhead off -o /tmp/out 2>/tmp/told >/dev/null &
exec 3</tmp/told; read banner <&3; echo "$banner"
# Both have ended before the collector hears of them.
kill -STOP $!
for place in "web.service plain" "pod1.slice:cri-containerd:$1 contained"; do
    mkdir /sys/fs/cgroup/${place% *}
    sh -c 'echo $$ >/sys/fs/cgroup/$0/cgroup.procs; exec $1 1000 0' ${place% *} "$0/${place#* }"
done
kill -CONT $!
kill $!; wait $!
cp /tmp/out $OUT
"""


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("series", guest.CHOSEN)
def test_short_processes_have_labels_on_a_host_with_only_cgroup_v1(tmp_path, tenants, series):
    command = ["sh", "-ec", ONLY_V1, tenants, CONTAINER]
    result = guest.run(series, command, out=tmp_path, timeout=800)
    assert result.status == 0, result.stderr
    labels = {
        p["name"]: p["labels"] for p in profiling.Profile(tmp_path / "out").report["processes"]
    }
    assert labels["plain"] == {"cgroup": "/web.service", "unit": "web.service"}
    assert labels["contained"]["container"] == CONTAINER


@pytest.mark.parametrize("path", ["/no/such.slice", "", "/../../../etc"])
def test_a_path_that_is_no_cgroup(tmp_path, cgroup, path):
    # The empty PID namespace is the scope if the check should ever fail.
    alone = ["unshare", "--pid", "--fork", "--mount-proc"]
    flags = ["--cgroup", path, "-d", "1", "--no-web", "-o", tmp_path / "out"]
    result = profiling.ebpfprof("system", *flags, prefix=alone, check=False)
    assert result.returncode == 1 and "is not a cgroup" in result.stderr
    assert not (tmp_path / "out").exists()
