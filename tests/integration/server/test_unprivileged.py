"""Once its app is loaded, the server must work where the installation cannot be read."""

import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

from ebpfprof.output import formats
from ebpfprof.output.dashboard.documents import DOCUMENTS
from tests import needs, profiling
from tests.unit.server import shop
from tests.unit.server.client import OWNER, STRANGER, ask

CONFINED = """
import os, sys
from pathlib import Path
import ebpfprof.output.report.rich_text
from ebpfprof.server.http import HttpServer
from ebpfprof.server.settings import WebSettings, bind
from ebpfprof.server.state import ServerState

listener = bind(WebSettings("0.0.0.0:0", metrics_functions=3))
server = HttpServer(ServerState(listener, Path("/recording")), 0)
server.load()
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
        expected |= {f"/export/{name}?lines=1&thread=shop": 200 for name in formats.EXTENSIONS}
        expected |= {f"/api/{name}?bucket=0.5&pid=100": 200 for name in DOCUMENTS}
        expected |= {f"/?token={token}": 200, "/missing%C3%A9": 404, "/api/stacks?from=x": 400}
        headers = {"Cookie": 'a="b\\073"', "Accept": "application/octet-stream"}
        found = {path: ask(listener, path, headers).status for path in expected}
        refused = ask(listener, "/", {"Host": "xn--bcher-kva.test"}, uid=STRANGER).status
        _, errors = server.communicate()
    assert (found, refused, errors, server.returncode) == (expected, 401, "", 0)


@pytest.mark.parametrize("secret", [None, ".", "ebpfprof/server/wsgi.py", "web/main.js"])
def test_the_app_is_loaded_early_only_if_the_caller_cannot_read_the_installation(secret):
    with (
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        profiling.started(["sleep", 600]) as idle,
    ):
        home = Path(folder)
        shutil.chown(home, OWNER)
        for name in ("ebpfprof", "web"):
            shutil.copytree(needs.REPOSITORY / name, home / "lib" / name)
        subprocess.run(["chmod", "-R", "a+rX", home / "lib"], check=True)
        if secret:
            (home / "lib" / secret).chmod(0o700)
        sudo = {"SUDO_UID": str(OWNER), "SUDO_GID": str(OWNER), "PYTHONPATH": str(home / "lib")}
        how = {"flags": profiling.CPU_ONLY, "env": sudo, "cwd": home / "lib"}
        with profiling.attached(home / "r", idle.pid, **how) as profile:
            early = has_loaded_protobuf(profile.process.pid)
            listener = SimpleNamespace(port=int(re.search(r":(\d+)/", profile.banner)[1]))
            statuses = [ask(listener, path).status for path in ("/", "/api/summary", "/metrics")]
            assert statuses == [200] * 3 and has_loaded_protobuf(profile.process.pid)
    assert "No CPU samples" in profile.stdout
    assert early == (secret is not None or not others_can_read(sys.prefix, needs.REPOSITORY))


def has_loaded_protobuf(parent):
    children = Path(f"/proc/{parent}/task/{parent}/children").read_text().split()
    return any("google/_upb" in Path(f"/proc/{pid}/maps").read_text() for pid in children)


def others_can_read(*folders):
    """The checkout and its environment stay on the path, and may be in a private home folder."""
    command = ["find", "-L", *folders, "-maxdepth", "1", "!", "-readable"]
    found = subprocess.run(command, user=OWNER, cwd="/", capture_output=True)
    return not (found.returncode or found.stdout)
