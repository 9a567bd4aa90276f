"""The daemon's life: kill -9, new runs, switches, its unit and its scrapers."""

import json
import re
import signal
import subprocess
import sys
import time
import types
import urllib.error
import urllib.parse

import pytest

from ebpfprof.recording.reader import Recording
from tests import needs, profiling
from tests.integration.heap.programs import table
from tests.ports import free_port
from tests.unit.server import client
from tests.unit.system.host import (
    ask,
    daemon,
    has_real_time_thread,
    metrics,
    proc,
    url_in,
    wait_for,
)
from tests.vm import guest

DEPLOY = needs.REPOSITORY / "deploy"
QUICK = ["--hz", "199", "--max-overhead", "off"]
PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
# The command, with a store that asks for a new run when the file `renew` appears.
IMPATIENT = """
import os; os.environ["OPENBLAS_NUM_THREADS"] = "1"
from ebpfprof.cli.main import main
from ebpfprof.recording.store import Store
write = Store.write
def write_and_ask(store, record):
    write(store, record)
    if os.path.exists("renew"):
        os.unlink("renew")
        store.wants_new_run = True
Store.write = write_and_ask
main()
"""


def switches(url, pid):
    found = json.loads(ask(f"{url}api/switches"))["processes"]
    return next((p for p in found if p["pid"] == pid and p["name"] == "plain"), None)


def switch(url, pid, collector, on):
    wait_for(lambda: switches(url, pid))
    ask(f"{url}api/switch", {"pid": pid, "collector": collector, "on": on})
    wait_for(lambda: switches(url, pid)[collector]["on"] == on)


def has_breakpoints(pid):
    """In malloc's library, whose code is otherwise shared with the file."""
    with open(f"/proc/{pid}/smaps") as smaps:
        code = re.search(r"r-xp [^\n]*/libc\.so.*?Anonymous: +(\d+)", smaps.read(), re.DOTALL)
    return int(code[1]) > 0


def test_kill_9_loses_two_seconds_at_most_and_a_restart_goes_on(tmp_path, cgroup, tenants):
    path = tmp_path / "out"
    command = [*profiling.EBPFPROF, "system", "--cgroup", cgroup.path, "-o", path, *QUICK]
    with profiling.started([*command, "--no-web"], env=profiling.ENVIRONMENT, **PIPES) as first:
        assert first.stderr.readline().startswith("Profiling")
        # Names may take longer than events on a busy host, and nothing is promised of them.
        cgroup.start(tenants / "plain", 300, 0).wait()
        wait_for(lambda: profiling.Profile(path).under("main", "plain_work"))
        cgroup.start(tenants / "plain", 1500, 0).wait()
        time.sleep(2)
        server = max(map(int, proc(first.pid, f"task/{first.pid}/children").split()))
        subprocess.run(["kill", "-9", str(server), str(first.pid)], check=True)
    before = cgroup.cpu_ns()
    with daemon(path, cgroup, *QUICK) as profile:
        assert metrics(profile.url)["ebpfprof_samples_total"] == 0
        cgroup.start(tenants / "contained", 1500, 0).wait()
    assert profile.under("main", "plain_work")
    assert profile.under("plain").total() == pytest.approx(before, rel=0.25)
    after = profile.under("contained", "main", "contained_work").total()
    assert after == pytest.approx(cgroup.cpu_ns() - before, rel=0.25)


def test_a_new_run_keeps_the_pid_the_port_and_the_switches(tmp_path, cgroup, tenants):
    tenant, path = cgroup.start(tenants / "plain", 20, 20), tmp_path / "out"
    flags = ["--cgroup", cgroup.path, "-o", path, "--force", "--listen", "127.0.0.1:0", *QUICK]
    command = [sys.executable, "-c", IMPATIENT, "system", *flags]
    with profiling.started(command, env=profiling.ENVIRONMENT, cwd=tmp_path, **PIPES) as running:
        url = url_in(running.stderr.readline())
        switch(url, tenant.pid, "gc", False)
        (tmp_path / "renew").touch()
        assert url_in(running.stderr.readline()) == url
        wait_for(lambda: (found := switches(url, tenant.pid)) and not found["gc"]["on"])
        running.send_signal(signal.SIGTERM)
        assert "Traceback" not in running.communicate()[1] and running.returncode == 0
    with Recording.open(path) as recording:
        assert recording.resumed.time_ns > 0
        assert sum(p.name == "plain" for p in recording.processes.values()) >= 2


def test_a_deleted_or_moved_store_is_followed_by_another(tmp_path, cgroup, tenants):
    path, moved = tmp_path / "out", tmp_path / "moved"
    with daemon(path, cgroup, *QUICK) as profile:
        cgroup.start(tenants / "plain", 300, 0).wait()
        wait_for(lambda: b"plain_work" in ask(f"{profile.url}export/folded"))
        for file in list(tmp_path.glob("out*")):
            file.unlink()
        assert "was deleted" in profile.process.stderr.readline()
        assert url_in(profile.process.stderr.readline()) == profile.url
        assert b"plain_work" not in ask(f"{profile.url}export/folded")
        cgroup.start(tenants / "plain", 300, 0).wait()
        wait_for(lambda: b"plain_work" in ask(f"{profile.url}export/folded"))
        path.rename(moved)
        assert "A new store is started" in profile.process.stderr.readline()
        assert url_in(profile.process.stderr.readline()) == profile.url
        cgroup.start(tenants / "contained", 300, 0).wait()
    assert profile.under("contained_work") and not profile.under("plain_work")
    assert profiling.Profile(moved).under("plain_work")
    assert {file.name for file in tmp_path.iterdir()} == {"out", "moved"}


def test_a_restart_or_a_switch_frees_nothing_and_lists_nothing_twice(tmp_path, cgroup, build):
    hoarder, path = cgroup.start(build("hoarder.c", name="plain")), tmp_path / "out"
    starts = []
    for switched_off in False, True:
        with daemon(path, cgroup, "--heap", "sampled", *QUICK) as profile:
            url = profile.url
            wait_for(lambda: metrics(url).get("ebpfprof_heap_live_blocks"))  # noqa: B023
            starts.append(metrics(url)["ebpfprof_start_time_seconds"])
            assert ask(f"{url}debug/pprof/heap")
            if switched_off:
                switch(url, hoarder.pid, "heap", False)
                wait_for(lambda: not metrics(url)["ebpfprof_heap_live_blocks"])  # noqa: B023
                with pytest.raises(urllib.error.HTTPError, match="404"):
                    ask(f"{url}debug/pprof/heap")
    [row] = [row for row in table(profile, "functions") if row["caller"] == "hoard"]
    assert (row["free_calls"], row["free_bytes"], row["live_blocks"]) == (0, 0, 0)
    assert row["left_blocks"] == row["alloc_calls"] > 0
    assert [leak["function"] for leak in profile.report["leaks"]] == ["hoard"]
    assert [p["name"] for p in profile.report["processes"]].count("plain") == 1
    assert starts[0] == starts[1] == pytest.approx(profile.report["started_unix_s"], abs=1e-6)


def test_heap_probes_follow_the_rules_and_the_switches(tmp_path, cgroup, tenants):
    ruled, switched, spared = (
        cgroup.start(tenants / "plain", 10, 30, under=f"{unit}.service") for unit in "abc"
    )
    (config := tmp_path / "my.toml").write_text('[[process]]\nunit = "a.*"\nheap = true')
    with daemon(tmp_path / "out", cgroup, "--config", config, *QUICK) as profile:
        url = profile.url
        wait_for(lambda: switches(url, switched.pid) and has_breakpoints(ruled.pid))

        port = types.SimpleNamespace(port=int(url.rstrip("/").rpartition(":")[2]))
        wish = json.dumps({"pid": spared.pid, "collector": "heap", "on": True})

        def post(body=wish, kind="application/json", uid=None, **headers):
            headers = {"Content-Type": kind, **headers}
            return client.ask(port, "/api/switch", headers, "POST", uid, body).status

        assert post(uid=client.STRANGER) == post(Origin="http://localhost:1") == 403
        assert post(kind="text/plain") == 415
        assert post(wish.replace("heap", "cpu")) == post("{") == 400
        assert post(wish.replace(str(spared.pid), str(profile.process.pid))) == 404
        assert client.ask(port, "/api/switches", uid=client.STRANGER).status == 403
        assert client.ask(port, "/metrics", uid=client.STRANGER).status == 200

        assert not has_breakpoints(switched.pid)
        switch(url, switched.pid, "heap", True)
        allocations = f"{url}export/folded?profile=alloc_space"
        wait_for(lambda: b"plain_work" in ask(f"{allocations}&pid={switched.pid}"))
        switch(url, switched.pid, "heap", False)
        on, off = switches(url, switched.pid)["heap"]["changes"]
        late = off["time_s"] + 2
        wait_for(lambda: b"plain_work" in ask(f"{allocations}&pid={ruled.pid}&from={late + 1}"))
        assert not has_breakpoints(spared.pid)

    def allocated(process, *flags):
        stacks = profile.folded("--pid", process.pid, *flags, profile="alloc_space")
        return profiling.under(stacks, "plain_work").total()

    assert on["on"] and not off["on"] and allocated(switched)
    assert allocated(ruled, "--from", late)
    with Recording.open(profile.path) as recording:
        armed = [(recording.processes[a.process].pid, a.end_ns) for a in recording.armed("heap")]
    assert {pid for pid, _ in armed} == {ruled.pid, switched.pid}
    assert max(end for pid, end in armed if pid == switched.pid) < late * 1e9


def test_the_units_capabilities_are_enough(tmp_path, cgroup, tenants):
    """For another user's program in a private folder, with kernel names and heap probes."""
    kept = re.search(r"CapabilityBoundingSet=(.*)", (DEPLOY / "ebpfprof.service").read_text())[1]
    bounds = ",".join(["-all", *(f"+{name[4:].lower()}" for name in kept.split())])
    (home := tmp_path / "home").mkdir(mode=0o700)
    subprocess.run(["cp", tenants / "plain", home], check=True)
    subprocess.run(["chown", "-R", str(client.STRANGER), home], check=True)
    user = [f"--reuid={client.STRANGER}", f"--regid={client.STRANGER}", "--clear-groups"]
    cgroup.start("setpriv", *user, "./plain", 20, 20, cwd=home)
    cgroup.start("dd", "if=/dev/zero", "of=/dev/null", "bs=1M")
    prefix = [needs.tool("setpriv"), f"--bounding-set={bounds}", "--no-new-privs"]
    flags = ["--cgroup", cgroup.path, "-o", tmp_path / "out", "--heap", "sampled", *QUICK]
    command = [*prefix, *profiling.EBPFPROF, "system", *flags, "--listen", "127.0.0.1:0"]
    with profiling.started(command, env=profiling.ENVIRONMENT, **PIPES) as running:
        url = url_in(running.stderr.readline())
        wait_for(lambda: b"plain_work" in ask(f"{url}export/folded?profile=alloc_space"))
        wait_for(lambda: b"vfs_read_[k]" in ask(f"{url}export/folded"))
        wait_for(lambda: has_real_time_thread(running.pid))
        running.terminate()
        assert "Traceback" not in running.communicate()[1] and running.returncode == 0
    assert profiling.Profile(tmp_path / "out").complete > 0.95


def test_the_alert_rules():
    test = needs.REPOSITORY / "tests/integration/system/alerts_test.yml"
    subprocess.run([needs.tool("promtool"), "test", "rules", test], check=True)


@pytest.mark.long
def test_prometheus_scrapes_it_and_every_shipped_query_finds_data(tmp_path, cgroup, tenants):
    cgroup.start(tenants / "plain", 20, 20)
    collect = "import gc, time\nwhile True: gc.collect(); time.sleep(0.01)"
    cgroup.start("/usr/bin/python3", "-c", collect)
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    queries += re.findall(r"ebpfprof_\w+", (DEPLOY / "alerts.yml").read_text())
    address = f"127.0.0.1:{free_port()}"

    def has_data(query):
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        try:
            answer = ask(
                f"http://{address}/api/v1/query?{urllib.parse.urlencode({'query': query})}"
            )
        except urllib.error.URLError:
            return False
        return json.loads(answer)["data"]["result"]

    with daemon(tmp_path / "out", cgroup, "--heap", "sampled") as profile:
        job = {"job_name": "ebpfprof", "static_configs": [{"targets": [profile.url[7:-1]]}]}
        settings = {"global": {"scrape_interval": "2s"}, "scrape_configs": [job]}
        settings["rule_files"] = [str(DEPLOY / "alerts.yml")]
        (config := tmp_path / "prometheus.yml").write_text(json.dumps(settings))
        flags = [f"--config.file={config}", f"--storage.tsdb.path={tmp_path}/data"]
        with profiling.started(
            [needs.tool("prometheus"), *flags, f"--web.listen-address={address}"]
        ):
            for query in queries:
                wait_for(lambda: has_data(query))  # noqa: B023
        pprof = [needs.tool("go"), "tool", "pprof", "-top", "-symbolize=none"]
        pprof.append(f"{profile.url}debug/pprof/profile?seconds=10")
        environment = {"HOME": str(tmp_path), "PATH": "/usr/bin"}
        assert "plain_work" in subprocess.check_output(pprof, text=True, env=environment)


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_whole_host_with_its_kernel_threads_on_linux_6_1(tmp_path, tenants):
    command = ["python", "-m", "tests.integration.system.whole_guest", str(tenants / "plain")]
    result = guest.run("6.1", command, out=tmp_path, timeout=800)
    assert result.status == 0 and "passed" in result.stdout, result.stderr
