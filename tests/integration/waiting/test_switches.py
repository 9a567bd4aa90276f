"""Off-CPU and lock collection, switched for each process of a daemon."""

import gzip
import subprocess
import time

from tests.integration.system.test_daemon import QUICK, has_breakpoints, switch, switches
from tests.integration.waiting.scenes import built, near, summed, table, weight
from tests.unit.system.host import Cgroup, ask, daemon, metrics, wait_for


def is_on_the_scheduler(pid):
    """Whether the process holds a link to the tracepoint of a context switch."""
    found = subprocess.run(["grep", "-rqs", "tp_name:.sched_switch", f"/proc/{pid}/fdinfo"])
    return found.returncode == 0


def test_each_switch_is_separate_and_for_one_process(build, tmp_path):
    program, scenes = built(build, name="plain"), (1000, "idle", "contender", "contender", "napper")
    quiet = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
    (config := tmp_path / "my.toml").write_text('[[process]]\nunit = "a.*"\nlocks = true')
    with (
        Cgroup() as cgroup,
        daemon(tmp_path / "out", cgroup, "--config", config, *QUICK, "--hz", "1999") as profile,
    ):
        url = profile.url
        switched, spared = (
            cgroup.start(program, *scenes, under="b.service", **quiet) for _ in "12"
        )
        wait_for(lambda: switches(url, spared.pid))
        assert "ebpfprof_offcpu_seconds_total" not in metrics(url)
        assert not is_on_the_scheduler(profile.process.pid)

        ruled = cgroup.start(program, *scenes, under="a.service", **quiet)
        wait_for(lambda: switches(url, ruled.pid) and has_breakpoints(ruled.pid))
        wait_for(lambda: is_on_the_scheduler(profile.process.pid))
        # Or the next newcomer's first sweep, from which its sleep counts, is put off for this one.
        wait_for(lambda: metrics(url).get("ebpfprof_lock_held_seconds_total"))
        switch(url, switched.pid, "off_cpu", True)
        time.sleep(4)
        switch(url, switched.pid, "off_cpu", False)
        assert not has_breakpoints(switched.pid)
        switch(url, ruled.pid, "locks", False)
        wait_for(lambda: not has_breakpoints(ruled.pid))
        wait_for(lambda: not is_on_the_scheduler(profile.process.pid))
        on, off = (change["time_s"] for change in switches(url, switched.pid)["off_cpu"]["changes"])
        totals = metrics(url)
        assert b"update_account" in gzip.decompress(ask(f"{url}debug/pprof/mutex"))

    threads = table(profile, "threads")
    rows = {p: [r for r in threads if r["pid"] == p.pid] for p in (ruled, switched, spared)}
    assert summed(rows[switched], "idle", "offcpu_ns") == near((off - on) * 1e9)
    assert weight(profile.folded("--pid", switched.pid, profile="offcpu"), "start_thread", "idle")
    assert summed(rows[switched], "contender", "lock_wait_ns") > 0
    assert summed(rows[ruled], "contender", "lock_wait_ns") > 0
    assert summed(rows[ruled], "contender", "lock_held_ns") > 0
    unknown = {switched: ["lock_held_ns"], ruled: ["offcpu_ns", "wakeups"]}
    unknown[spared] = ["offcpu_ns", "lock_wait_ns", "lock_held_ns"]
    for process, columns in unknown.items():
        assert {row[column] for row in rows[process] for column in columns} == {None}
    for series in (
        "offcpu_seconds",
        "runqueue_seconds",
        "lock_wait_seconds",
        "lock_held_seconds",
        "wakeups",
    ):
        assert totals[f"ebpfprof_{series}_total"] > 0
