"""After its constructor, the server must work where the installation cannot be read."""

import subprocess
import sys
from types import SimpleNamespace

from ebpfprof.output import formats
from ebpfprof.output.dashboard import documents
from ebpfprof.output.dashboard.discovery import modules_of
from tests import needs
from tests.unit.server import shop
from tests.unit.server.client import STRANGER, ask

CONFINED = """
import os, sys
from pathlib import Path
from ebpfprof.server.http import HttpServer
from ebpfprof.server.settings import WebSettings, bind

listener = bind(WebSettings("0.0.0.0:0", metrics_functions=3))
server = HttpServer(listener, Path("/recording"), 0)
os.chroot(sys.argv[1])
os.chdir("/")
# Some libraries swallow a failed import, and quietly do less.
sys.addaudithook(lambda event, args: event == "import" and print(args[0], file=sys.stderr))
server.start()
print(listener.port, listener.token, flush=True)
sys.stdin.read()
server.stop()
"""


def test_every_route_works_in_an_empty_root(tmp_path):
    needs.root()
    shop.write(tmp_path / "recording")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", CONFINED, tmp_path], text=True, **pipes) as server:
        port, token = server.stdout.readline().split()
        listener = SimpleNamespace(port=int(port))
        expected = dict.fromkeys(["/", "/web/main.js", "/metrics", "/debug/pprof/profile"], 200)
        expected |= {f"/export/{name}?lines=1&thread=shop": 200 for name in formats.names()}
        expected |= {f"/api/{name}?bucket=0.5&pid=100": 200 for name in modules_of(documents)}
        expected |= {f"/?token={token}": 200, "/missing%C3%A9": 404, "/api/stacks?from=x": 400}
        headers = {"Cookie": 'a="b\\073"', "Accept": "application/octet-stream"}
        found = {path: ask(listener, path, headers).status for path in expected}
        refused = ask(listener, "/", {"Host": "xn--bcher-kva.test"}, uid=STRANGER).status
        _, errors = server.communicate()
    assert (found, refused, errors, server.returncode) == (expected, 401, "", 0)
