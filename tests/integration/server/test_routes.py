import re
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

from ebpfprof.server.routes import pprof
from tests import needs, profiling, synthetic
from tests.synthetic import Sample
from tests.unit.server.client import ask, serving


def go_pprof(source, tmp_path, *flags):
    command = [needs.tool("go"), "tool", "pprof", "-top", "-symbolize=none", *flags, source]
    environment = profiling.ENVIRONMENT | {"PPROF_TMPDIR": str(tmp_path)}
    return subprocess.run(
        command, capture_output=True, text=True, check=True, env=environment
    ).stdout


def test_go_tool_pprof_fetches_cpu_and_heap(server, tmp_path):
    top = go_pprof(f"{server.url}debug/pprof/profile?seconds=2&pid=100", tmp_path, "-unit=ms")
    assert re.search(r"800ms 40.00% .* parse_request", top), top
    heap = [Sample("main;leak", 4096, profile="inuse_space")]
    with serving(synthetic.write(tmp_path / "r", heap)) as listener:
        assert re.search(
            r"4kB +100% .* leak", go_pprof(f"{listener.url}debug/pprof/heap", tmp_path)
        )


def test_a_live_profile_covers_the_next_seconds(live, tmp_path, monkeypatch):
    waiting, wait_until = threading.Event(), pprof._wait_until
    monkeypatch.setattr(pprof, "_wait_until", lambda *args: waiting.set() or wait_until(*args))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, live.listener, "/debug/pprof/profile?seconds=2")
        assert waiting.wait(60)
        assert "ebpfprof_samples_total 1.0" in ask(live.listener, "/metrics").text
        live.rest()
        (tmp_path / "cpu.pb.gz").write_bytes(reply.result().body)
    assert set(re.findall(r"second\d", go_pprof(tmp_path / "cpu.pb.gz", tmp_path))) == {
        "second1",
        "second2",
    }
    assert "ebpfprof_samples_total 4.0" in ask(live.listener, "/metrics").text
