"""Starting a server, and asking it things as one user or another."""

import contextlib
import http.client
import json
import os
import socket
from typing import NamedTuple

from ebpfprof.server.http import HttpServer
from ebpfprof.server.settings import WebSettings, bind
from ebpfprof.server.state import ServerState

OWNER = 54321
STRANGER = 54322


class Reply(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def text(self):
        return self.body.decode()

    @property
    def json(self):
        assert self.status == 200, self.text
        return json.loads(self.body)


@contextlib.contextmanager
def serving(path, listen="127.0.0.1:0", owner=None, baseline=None, **settings):
    listener = bind(WebSettings(listen, **settings))
    server = HttpServer(ServerState(listener, path, baseline), owner or os.getuid())
    server.start()
    try:
        yield listener
    finally:
        server.stop()


def socket_of(uid, family=socket.AF_INET):
    """A socket made by another user. Needs root."""
    os.seteuid(uid)
    try:
        return socket.socket(family)
    finally:
        os.seteuid(0)


def ask(listener, path, headers=None, method="GET", uid=None, body=None):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", listener.port, 60)) as client:
        if uid is not None:
            client.sock = socket_of(uid)
            client.sock.connect(("127.0.0.1", listener.port))
        client.request(method, path, body, headers or {})
        reply = client.getresponse()
        return Reply(reply.status, reply.headers, reply.read())
