"""The Flask application, served by waitress on background threads."""

import encodings.idna  # Werkzeug would import these two on first use.
import encodings.latin_1  # noqa: F401
import logging
import sys
import threading
from contextlib import suppress
from typing import Any
from wsgiref.types import WSGIEnvironment

import numpy.ma  # noqa: F401  # numpy.unique would import it on first use.
from flask import Flask, Response
from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ThreadedTaskDispatcher, WSGITask
from werkzeug.exceptions import HTTPException

from ebpfprof.common.errors import UserError
from ebpfprof.server.access import CONNECTION, AccessControl
from ebpfprof.server.routes import api, export, metrics, page, pprof
from ebpfprof.server.state import ServerState

THREADS = 8
LARGEST_REQUEST = 64 * 1024
# The thread that writes the recording gives up the GIL at every SQLite call, and waits this long
# to get it back from a query. Python's default of 5 ms turns a commit into seconds.
SWITCH_INTERVAL_S = 0.0002


def create_app(state: ServerState, owner_uid: int) -> Flask:
    app = Flask(__name__, static_folder=None, template_folder=None)
    AccessControl(state.listener, owner_uid).guard(app)
    for routes in (api, export, metrics, page, pprof):
        app.register_blueprint(routes.blueprint(state))

    @app.errorhandler(HTTPException)
    def refuse(error: HTTPException) -> Response:
        return Response(f"{error.description}\n", error.code, mimetype="text/plain")

    @app.errorhandler(UserError)
    def explain(error: UserError) -> Response:
        return Response(f"{error}\n", 400, mimetype="text/plain")

    return app


class _Task(WSGITask):
    def get_environment(self) -> WSGIEnvironment:
        return {**super().get_environment(), CONNECTION: self.channel.socket}


class _Channel(HTTPChannel):
    task_class = _Task


class WsgiServer:
    def __init__(self, state: ServerState, owner_uid: int) -> None:
        self._workers = ThreadedTaskDispatcher()
        self._channels: dict[int, Any] = {}
        # Warnings about a full queue or a vanished client would only garble the status line.
        logging.getLogger("waitress").setLevel(logging.ERROR)
        server: Any = create_server(
            create_app(state, owner_uid),
            map=self._channels,
            _dispatcher=self._workers,
            sockets=[state.listener.socket],
            ident="ebpfprof",
            asyncore_use_poll=True,
            asyncore_loop_timeout=5,
            channel_timeout=60,
            channel_request_lookahead=1,
            max_request_body_size=LARGEST_REQUEST,
            max_request_header_size=LARGEST_REQUEST,
            # Beyond this, waitress would spill a profile into a temporary file.
            outbuf_overflow=sys.maxsize,
            log_socket_errors=False,
        )
        server.channel_class = _Channel
        self._server = server
        self._loop = threading.Thread(target=self._server.run, name="http", daemon=True)

    def start(self) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._workers.set_thread_count(THREADS)
        self._loop.start()

    def stop(self) -> None:
        self._workers.shutdown(timeout=2)
        if self._loop.is_alive():
            with suppress(OSError):  # A loop that is awake may close the trigger before we write.
                self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._channels))
            self._loop.join(timeout=2)
        else:
            wasyncore.close_all(self._channels)
