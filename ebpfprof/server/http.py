"""The HTTP server. Its libraries take 0.1 s to import, so they wait for the first connection."""

import os
import select
import threading
from typing import TYPE_CHECKING

from ebpfprof.server.state import ServerState

if TYPE_CHECKING:
    from ebpfprof.server.wsgi import WsgiServer


class HttpServer:
    def __init__(self, state: ServerState, owner_uid: int) -> None:
        self.state, self._owner_uid = state, owner_uid
        self._wsgi: WsgiServer | None = None
        self._stop_event = os.eventfd(0)
        self._waiter = threading.Thread(target=self._serve_once_asked, daemon=True)

    def load(self) -> "WsgiServer":
        """Imports the libraries and the routes, if that has not been done."""
        from ebpfprof.server.wsgi import WsgiServer

        self._wsgi = self._wsgi or WsgiServer(self.state, self._owner_uid)
        return self._wsgi

    def start(self) -> None:
        self._waiter.start()

    def stop(self) -> None:
        """Closes the port and the recording. Call it before the writer closes."""
        self.state.stopping.set()
        self.state.wait_for_live_pages()
        os.eventfd_write(self._stop_event, 1)
        if self._waiter.is_alive():
            self._waiter.join()
        os.close(self._stop_event)
        if self._wsgi:
            self._wsgi.stop()
        self.state.close()

    def _serve_once_asked(self) -> None:
        poller = select.poll()
        for readable in (self.state.listener.socket, self._stop_event):
            poller.register(readable, select.POLLIN)
        poller.poll()
        if not self.state.stopping.is_set():
            self.load().start()
