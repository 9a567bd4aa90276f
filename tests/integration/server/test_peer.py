import os
import socket

import pytest

from ebpfprof.server import peer
from tests import needs
from tests.unit.server.client import STRANGER, socket_of

ROUTES = [
    pytest.param("127.0.0.1", "127.0.0.1", id="ipv4"),
    pytest.param("::1", "::1", id="ipv6"),
    pytest.param("::ffff:127.0.0.1", "127.0.0.1", id="mapped server"),
    pytest.param("127.0.0.1", "::ffff:127.0.0.1", id="mapped client"),
    pytest.param("127.0.0.2", "127.0.0.2", id="another loopback address"),
]


def family(host):
    return socket.AF_INET6 if ":" in host else socket.AF_INET


@pytest.fixture(params=["netlink", "proc"], autouse=True)
def one_way(request, monkeypatch):
    def unavailable(*endpoints):
        raise OSError

    if request.param == "proc":
        monkeypatch.setattr(peer, "uid_by_netlink", unavailable)
    else:
        monkeypatch.setattr(peer, "uid_by_proc", lambda *endpoints: None)


@pytest.mark.parametrize(("listen", "connect"), ROUTES)
def test_the_owner_is_known_until_it_closes_its_socket(listen, connect):
    needs.root()
    with socket.socket(family(listen)) as server, socket_of(STRANGER, family(connect)) as client:
        server.bind((listen, 0))
        server.listen()
        client.connect((connect, server.getsockname()[1]))
        with server.accept()[0] as connection:
            assert peer.peer_uid(connection) == STRANGER
            client.shutdown(socket.SHUT_WR)
            assert peer.peer_uid(connection) == STRANGER
            client.close()
            assert peer.peer_uid(connection) is None


def test_a_listener_on_the_peers_port_is_not_the_peer():
    with socket.create_server(("127.0.0.1", 0)) as listening:
        source = peer.Endpoint(peer.ip_address("127.0.0.1"), listening.getsockname()[1])

        class Connection:
            def getpeername(self):
                return "127.0.0.1", source.port

            def getsockname(self):
                return "127.0.0.1", 9

        assert peer.peer_uid(Connection()) is None


def test_our_own_connection():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()),
        server.accept()[0] as connection,
    ):
        assert peer.peer_uid(connection) == os.geteuid()
