import json
import subprocess
import time
import urllib.request

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests import needs, synthetic
from tests.ports import free_port
from tests.synthetic import HOSTILE_NAMES, Sample
from tests.unit.server.client import ask, serving


def scrape(listener):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(ask(listener, "/metrics").text)
        for sample in family.samples
    }


def check_with_promtool(listener):
    command = [needs.tool("promtool"), "check", "metrics"]
    done = subprocess.run(command, input=ask(listener, "/metrics").body, capture_output=True)
    assert done.returncode == 0, done.stderr


def test_values(server):
    metrics = scrape(server)
    expected = {
        ("ebpfprof_samples_total",): 1120,
        ("ebpfprof_lost_total",): 3,
        ("ebpfprof_truncated_samples_total", "no_unwind_info"): 2,
        ("ebpfprof_truncated_samples_total", "too_deep"): 0,
        ("ebpfprof_cpu_seconds_total", "kernel"): 2,
        ("ebpfprof_cpu_seconds_total", "managed"): 2,
        ("ebpfprof_cpu_seconds_total", "native"): 7.2,
        ("ebpfprof_cpu_seconds_total", "unknown"): 0.03,
        ("ebpfprof_profiler_cpu_seconds_total",): 0.25,
        ("ebpfprof_profiler_memory_bytes",): 9e7,
        ("ebpfprof_overhead_ratio", "cpu"): 0.004,
        ("ebpfprof_target_resident_memory_bytes",): 58 * 2**20,
    }
    assert {key: metrics[key] for key in expected} == pytest.approx(expected)
    assert all(name.startswith("ebpfprof_") for name, *_ in metrics)
    check_with_promtool(server)


def test_no_names_unless_asked(shop, server):
    text = ask(server, "/metrics").text
    assert not [name for name in ("parse_request", "shop", "libc", "http.c") if name in text]
    with serving(shop, metrics_functions=1) as listener:
        named = {key: value for key, value in scrape(listener).items() if "function" in key[0]}
    assert named == {("ebpfprof_function_cpu_seconds_total", "parse_request", "shop"): 4}


def test_hostile_function_names(tmp_path):
    path = synthetic.write(tmp_path / "r", [([name], 10**9) for name in HOSTILE_NAMES])
    with serving(path, metrics_functions=50) as listener:
        check_with_promtool(listener)
        assert sum("function" in key[0] for key in scrape(listener)) == len(HOSTILE_NAMES)


def test_series_do_not_grow_with_processes(tmp_path):
    def series(count):
        samples = [Sample("main", process=f"job{n}", pid=n + 1) for n in range(count)]
        with serving(synthetic.write(tmp_path / f"r{count}", samples)) as listener:
            return set(scrape(listener))

    assert series(10_000) == series(1)


def test_an_unreadable_recording_is_not_named(tmp_path):
    with serving(tmp_path / "secret-name") as listener:
        reply = ask(listener, "/metrics")
    assert reply.status == 503
    assert "secret" not in reply.text


def test_prometheus_scrapes_it(server, tmp_path):
    job = {"job_name": "e", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
    config = {"global": {"scrape_interval": "1s"}, "scrape_configs": [job]}
    (tmp_path / "config.yml").write_text(json.dumps(config))
    address = f"127.0.0.1:{free_port()}"
    command = [needs.tool("prometheus"), "--config.file=config.yml", "--storage.tsdb.path=data"]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    found, deadline = [], time.monotonic() + 60
    with subprocess.Popen([*command, f"--web.listen-address={address}"], cwd=tmp_path) as process:
        try:
            while not found and process.poll() is None and time.monotonic() < deadline:
                time.sleep(0.25)
                try:
                    url = f"http://{address}/api/v1/query?query=ebpfprof_samples_total"
                    with direct.open(url) as reply:
                        found = json.load(reply)["data"]["result"]
                except OSError:
                    continue
        finally:
            process.kill()
    assert [series["value"][1] for series in found] == ["1120"]
