"""Against a mock of Pyroscope's `/ingest` on loopback."""

import contextlib
import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from ebpfprof.formats._pprof_messages import Profile
from ebpfprof.recording.reader import Recording
from ebpfprof.server import push
from tests import synthetic
from tests.system.host import daemon, wait_for


@contextlib.contextmanager
def pyroscope(*statuses):
    """Answers with these, and then with 200. Yields its URL and the requests."""
    requests, statuses = [], list(statuses)

    class Ingest(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            url, profile = urlsplit(self.path), Profile.FromString(gzip.decompress(body))
            requests.append((url.path, dict(parse_qsl(url.query)), self.headers, profile))
            self.send_response(statuses.pop(0) if statuses else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Ingest) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", requests
        server.shutdown()


@pytest.fixture
def pushing(tmp_path, monkeypatch):
    """Pushes a recording of 60 s, which grows by 10 s at each look."""
    monkeypatch.setattr(push, "INTERVAL_S", 0.01)
    monkeypatch.setattr(push, "MAX_PAUSE_S", 0.01)
    samples = [synthetic.Sample("main;work", 10, second + 0.5) for second in range(60)]
    path = synthetic.write(tmp_path / "out", samples)

    def pushing(url):
        told, lengths = [], iter(range(20, 71, 10))
        pusher = push.Pusher(url, told.append)
        with Recording.open(path) as recording:

            def reading():
                recording.duration_ns = next(lengths, 60) * 10**9
                return contextlib.nullcontext(recording)

            pusher.start(reading, 0)
            wait_for(lambda: pusher.outcomes.total() == 6)
            pusher.stop()
        return +pusher.outcomes, told

    return pushing


def total(requests):
    return sum(sample.value[0] for *_, profile in requests for sample in profile.sample)


def test_each_second_is_sent_once_in_spite_of_failures(pushing):
    with pyroscope(503, 429) as (url, requests):
        outcomes, told = pushing(url.replace("//", "//me:p%40ss@") + "/prefix/")
    assert outcomes == {"sent": 6} and total(requests[2:]) == 600
    assert "status 503" in told[0] and "works again" in told[1] and "p%40ss" not in str(told)
    path, query, headers, profile = requests[-1]
    assert (path, headers["Authorization"]) == ("/prefix/ingest", "Basic bWU6cEBzcw==")
    assert (query["name"], query["format"]) == ("ebpfprof{hostname=synthetic}", "pprof")
    assert (query["from"], query["until"]) == ("1700000050", "1700000060")
    assert profile.time_nanos == 1700000050 * 10**9
    assert profile.string_table[profile.sample_type[0].type] == "cpu"


def test_a_refusal_is_not_retried_and_retries_end(pushing):
    with pyroscope(422, *[500] * push.MAX_ATTEMPTS) as (url, requests):
        assert pushing(url)[0] == {"refused": 1, "dropped": 1, "sent": 4}
    assert len(requests) == 1 + push.MAX_ATTEMPTS + 4


def test_a_target_that_hangs_fills_only_the_spool(pushing, monkeypatch):
    monkeypatch.setattr(push, "MAX_SPOOL_BYTES", 500)
    monkeypatch.setattr(push, "TIMEOUT_S", 0.02)
    held, add = [], push.Pusher._add
    monkeypatch.setattr(push.Pusher, "_add", lambda p, u: (add(p, u), held.append(p.spooled_bytes)))
    with socket.create_server(("127.0.0.1", 0)) as silent:
        outcomes, told = pushing(f"http://127.0.0.1:{silent.getsockname()[1]}")
    assert outcomes == {"dropped": 6} and len(told) == 1
    assert 0 < max(held) <= 500


def test_the_daemon_pushes_what_it_stores(tmp_path, cgroup, tenants):
    with (
        pyroscope() as (url, requests),
        daemon(tmp_path / "out", cgroup, "--push", url, "--hz", "99", "--no-gc") as profile,
    ):
        cgroup.start(tenants / "plain", 500, 0, under="web.service").wait()
    assert total(requests) == profile.stacks.total() > 0
    assert {"plain_work", "web.service"} <= {s for *_, p in requests for s in p.string_table}
