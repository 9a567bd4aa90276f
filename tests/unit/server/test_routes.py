import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from ebpfprof.output.dashboard.documents import DOCUMENTS, DocumentSpec
from ebpfprof.recording import model
from ebpfprof.server.routes import pprof
from tests import profiling, synthetic
from tests.synthetic import SECOND
from tests.unit.server.client import ask, serving


def test_stacks_equal_the_folded_export(server, shop):
    tree = ask(server, "/api/stacks?pid=100&from=6&to=6.3").json
    labels, paths = tree["labels"], [[]]
    for parent, label in zip(tree["parent"][1:], tree["label"][1:], strict=True):
        suffix = "_[k]" if labels["kind"][label] == "kernel" else ""
        paths.append([*paths[parent], labels["name"][label] + suffix])
    found = {";".join(path): own for path, own in zip(paths, tree["self"], strict=True) if own}
    assert sum(found.values()) == 400_000_000
    assert found == synthetic.folded(shop, pids=(100,), start_ns=6 * SECOND, end_ns=6_300_000_000)


def test_resident_memory_counts_each_process_while_it_lives(tmp_path):
    extra = [
        model.Process(1, 7, "sh", 0, end_ns=1_500_000_000),
        model.Process(2, 7, "app", 1_500_000_000, end_ns=3_900_000_000),
        model.Readings(SECOND, 1, {"rss_bytes": 10}),
        model.Readings(2 * SECOND, 2, {"rss_bytes": 200}),
        model.Readings(3 * SECOND, 2, {"rss_bytes": 300}),
    ]
    with serving(synthetic.write(tmp_path / "r", [], duration=4, extra=extra)) as listener:
        assert ask(listener, "/api/rss").json["weights"] == [10, 200, 300, 300]


@pytest.mark.parametrize(
    ("path", "status", "words"),
    [
        ("/api/stacks?profile=nope", 400, "no profile"),
        ("/api/stacks?from=nan", 400, "out of range"),
        ("/api/stacks?from=x", 400, "not a number"),
        ("/api/stacks?pid=1e99", 400, "out of range"),
        ("/api/stacks?from=2&to=1", 400, "ends before"),
        ("/api/nope", 404, "no such document"),
        ("/api/diff", 404, "no baseline"),
        ("/export/nope", 404, "no such format"),
        ("/web/../pyproject.toml", 404, "not found"),
        ("/debug/pprof/heap", 404, "not being collected"),
        ("/debug/pprof/profile?seconds=-1", 400, "out of range"),
    ],
)
def test_bad_requests(server, path, status, words):
    reply = ask(server, path)
    assert reply.status == status
    assert words in reply.text


def test_an_abandoned_recording_is_not_waited_for(live, monkeypatch):
    monkeypatch.setattr(pprof, "STALLED_S", 0)
    assert ask(live.listener, "/debug/pprof/profile?seconds=999").status == 503


def test_the_writer_commits_during_a_query_that_does_not_end(live, monkeypatch):
    inside, written = threading.Event(), threading.Event()

    def endless(recording, selection, parameters):
        for _ in recording.chunks(selection):
            inside.set()
            while not written.is_set():
                pass
        return {}

    monkeypatch.setitem(DOCUMENTS, "stacks", DocumentSpec(endless))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(ask, live.listener, "/api/stacks")
        try:
            assert inside.wait(60)
            live.rest()
        finally:
            written.set()
        assert reply.result().status == 200
    assert ask(live.listener, "/api/summary").json["duration_s"] == 4


def test_serve_until_terminated(shop):
    command = [*profiling.EBPFPROF, "serve", shop, "--listen", "127.0.0.1:0"]
    with profiling.started(command, stderr=subprocess.PIPE, env=profiling.ENVIRONMENT) as process:
        port = re.search(r"http://127.0.0.1:(\d+)/", process.stderr.readline())[1]
        assert "parse_request" in ask(SimpleNamespace(port=int(port)), "/export/folded").text
        process.send_signal(signal.SIGTERM)
        assert (process.stderr.read(), process.wait()) == ("", 0)


def test_serve_refuses_what_is_no_recording(tmp_path):
    (tmp_path / "notes").write_text("hello, and enough text to fill a header")
    result = profiling.ebpfprof("serve", tmp_path / "notes", check=False)
    assert result.returncode == 1
    assert "not an ebpfprof recording" in result.stderr
