"""The HTTP server, on background threads.

Flask and the routes take about a tenth of a second to import, so they wait for the first request.
"""

import logging
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from waitress import wasyncore
from waitress.channel import HTTPChannel
from waitress.server import create_server
from waitress.task import ThreadedTaskDispatcher, WSGITask

from ebpfprof.server.settings import CONNECTION, Listener
from ebpfprof.server.state import RecordingSource, ServerState

THREADS = 8
LARGEST_REQUEST = 64 * 1024
# The thread that writes the recording gives up the GIL at every SQLite call, and waits this long
# to get it back from a query. Python's default of 5 ms turns a commit into seconds.
SWITCH_INTERVAL_S = 0.0002


class _Task(WSGITask):
    def get_environment(self) -> dict[str, Any]:
        return {**super().get_environment(), CONNECTION: self.channel.socket}


class _Channel(HTTPChannel):
    task_class = _Task


class HttpServer:
    def __init__(
        self,
        listener: Listener,
        recording_path: RecordingSource,
        owner_uid: int,
        baseline: RecordingSource | None = None,
    ) -> None:
        """The recording need not exist yet. `baseline` is a second one to compare it with."""
        self.state = ServerState(listener, recording_path, baseline)
        self._owner_uid = owner_uid
        self._app: Callable[..., Iterable[bytes]] | None = None
        self._loading = threading.Lock()
        self._workers = ThreadedTaskDispatcher()
        self._channels: dict[int, Any] = {}
        # Warnings about a full queue or a vanished client would only garble the status line.
        logging.getLogger("waitress").setLevel(logging.ERROR)
        server: Any = create_server(
            lambda *request: self.load_app()(*request),
            map=self._channels,
            _dispatcher=self._workers,
            sockets=[listener.socket],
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

    def load_app(self) -> Callable[..., Iterable[bytes]]:
        """After this, no request reads a file of the installation."""
        with self._loading:
            if self._app is None:
                from ebpfprof.server.app import create_app

                self._app = create_app(self.state, self._owner_uid)
            return self._app

    def start(self) -> None:
        sys.setswitchinterval(SWITCH_INTERVAL_S)
        self._workers.set_thread_count(THREADS)
        self._loop.start()

    def stop(self) -> None:
        """Close the port and the recording. Call it before the writer closes."""
        self.state.stopping.set()
        self.state.wait_for_live_pages()
        self._workers.shutdown(timeout=2)
        if self._loop.is_alive():
            with suppress(OSError):  # A loop that is awake may close the trigger before we write.
                self._server.trigger.pull_trigger(lambda: wasyncore.close_all(self._channels))
            self._loop.join(timeout=2)
        else:
            wasyncore.close_all(self._channels)
        self.state.close()
