import socket
import subprocess
import sys
from contextlib import closing

import click
import pytest
from click.testing import CliRunner

from ebpfprof.cli.web_flags import web_flags
from ebpfprof.common.errors import UserError
from ebpfprof.server import settings
from ebpfprof.server.settings import WebSettings, bind


@pytest.fixture
def taken_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield taken.getsockname()[1]


def test_default_port_gives_way_to_the_next_free_one(taken_port, monkeypatch):
    monkeypatch.setattr(settings, "DEFAULT_PORT", taken_port)
    with closing(bind(WebSettings())) as listener:
        assert taken_port < listener.port < taken_port + settings.PORTS_TRIED
        assert listener.url == f"http://127.0.0.1:{listener.port}/"
        assert listener.token is None


def test_a_chosen_port_in_use_is_an_error(taken_port):
    with pytest.raises(UserError, match="the port is in use"):
        bind(WebSettings(f"127.0.0.1:{taken_port}"))


@pytest.mark.parametrize(
    ("address", "cause"),
    [
        ("7878", "not HOST:PORT"),
        ("::1:7878", "not HOST:PORT"),
        ("localhost:http", "not HOST:PORT"),
        ("127.0.0.1:65536", "not HOST:PORT"),
        ("a..b:7878", "does not resolve"),
        ("192.0.2.1:7878", "no such address"),
    ],
)
def test_bad_addresses(address, cause):
    with pytest.raises(UserError, match=cause):
        bind(WebSettings(address))


def test_beyond_loopback_a_token_is_made_and_printed():
    with closing(bind(WebSettings(":0"))) as listener:
        assert len(listener.token) >= 32
        assert listener.url.endswith(f":{listener.port}/?token={listener.token}")


def test_a_token_from_a_file_is_not_printed(tmp_path):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
    with closing(bind(WebSettings("127.0.0.1:0", tmp_path / "token"))) as listener:
        assert listener.token == "0123456789abcdef"
        assert "token" not in listener.url


@pytest.mark.parametrize(
    "content", [None, b"", b"short", b"two words, and long enough", b"x" * 999]
)
def test_bad_token_files(tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    with pytest.raises(UserError, match="token"):
        bind(WebSettings("127.0.0.1:0", tmp_path / "token"))


def test_flags():
    seen = []

    @click.command()
    @web_flags
    @click.option("--hz", type=int)
    def command(web, hz):
        seen.append((web, hz))

    invoke = CliRunner().invoke
    invoke(command, ["--listen", "[::1]:1", "--metrics-functions", "3", "--hz", "9"])
    invoke(command, ["--no-web"])
    assert seen == [(WebSettings("[::1]:1", None, 3), 9), (None, None)]
    assert isinstance(invoke(command, ["--no-web", "--listen", ":1"]).exception, UserError)


@pytest.mark.parametrize(
    "module", ["cli.attach", "cli.system", "capture.session.record", "server.http"]
)
def test_start_up_leaves_the_web_and_terminal_libraries_for_later(module):
    script = f"import sys, ebpfprof.{module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"flask", "werkzeug", "prometheus_client", "google.protobuf", "rich"} & set(loaded)
