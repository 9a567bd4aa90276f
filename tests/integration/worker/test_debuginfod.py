import http.server
import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager

import pytest

from ebpfprof.common.symbols import NameSource
from ebpfprof.worker.client import Worker
from tests import needs
from tests.ports import free_port
from tests.unit.worker.naming import build_id, names, nm, split


@pytest.fixture
def ask(build, tmp_path, monkeypatch):
    """What a fresh worker calls a stripped program's static function, given these servers."""
    program = build("names_sample.c", "-g")
    stripped, _ = split(program, tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    def through(*urls):
        monkeypatch.setenv("DEBUGINFOD_URLS", " ".join(urls))
        with Worker() as worker:
            return names(nm(program)["hidden_loop"], stripped, worker=worker)

    return through


@contextmanager
def serving(body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(body)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def wait_for(url):
    deadline = time.monotonic() + 30
    while True:
        try:
            return urllib.request.urlopen(url).close()
        except OSError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)


def test_the_real_debuginfod_after_a_server_with_the_wrong_file(build, tmp_path, ask):
    program = build("names_sample.c", "-g")
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [needs.tool("debuginfod"), "-d", ":memory:", "-p", str(port), "-F", tmp_path]
    with (
        subprocess.Popen(command, env={}, stderr=subprocess.DEVNULL) as server,
        serving(build("names_sample.c", "-g", "-no-pie").read_bytes()) as wrong,
    ):
        try:
            wait_for(f"{url}/buildid/{build_id(program)}/debuginfo")
            assert ask(wrong, url + "/") == names(nm(program)["hidden_loop"], program)
        finally:
            server.kill()


def test_a_silent_server_and_a_file_over_the_limit(build, ask, monkeypatch):
    body = build("names_sample.c", "-g").read_bytes()
    with socket.create_server(("127.0.0.1", 0)) as silent, serving(body) as large:
        assert ask(large).source == NameSource.DEBUG_INFO
        monkeypatch.setenv("DEBUGINFOD_TIMEOUT", "1")
        monkeypatch.setenv("DEBUGINFOD_MAXSIZE", str(len(body) - 1))
        found = ask(f"http://127.0.0.1:{silent.getsockname()[1]}", large)
    assert found.source == NameSource.DYNSYM
