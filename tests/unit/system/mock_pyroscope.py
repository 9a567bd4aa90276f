"""What the unit and the integration tests of test_push.py share."""

import contextlib
import gzip
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlsplit

from tests.unit.formats.pprof_reading import parse_pprof

FAILED = "pushing IngestInput-pprof failed push series with index 0 and id  failed: "
UNAVAILABLE = 422, FAILED + "unavailable: empty ring"
INVALID = FAILED + "invalid_argument: the profile with labels '{}' "


@contextlib.contextmanager
def pyroscope(*answers, most_samples=16_000, most_bytes=2 << 20):
    """Gives these answers, and then takes what is within its limits while it is `up`."""
    answers = list(answers)
    mock = SimpleNamespace(up=True, requests=[], profiles=[])

    def answer(body):
        if answers or not mock.up:
            return answers.pop(0) if answers else UNAVAILABLE
        if len(gzip.decompress(body)) > most_bytes:
            return 429, "resource_exhausted: push rate limit exceeded"
        if len(parse_pprof(body).sample) > most_samples:
            return 422, INVALID + "exceeds the samples count limit"
        return 200, ""

    class Ingest(BaseHTTPRequestHandler):
        def do_POST(self):
            body, url = self.rfile.read(int(self.headers["Content-Length"])), urlsplit(self.path)
            status, message = answer(body)
            mock.requests.append((url.path, dict(parse_qsl(url.query)), self.headers))
            mock.profiles += [parse_pprof(body)] * (status == 200)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps({"code": "unknown", "message": message}).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Ingest) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        mock.url = f"http://127.0.0.1:{server.server_port}"
        yield mock
        server.shutdown()
