"""The server process's work for a daemon: the store, the switches and the pushes."""

import contextlib
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from ebpfprof.common.stderr import warn
from ebpfprof.recording.model import Progress, Record
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.store import Store
from ebpfprof.server.settings import PushSettings

if TYPE_CHECKING:
    from ebpfprof.server.http import HttpServer


class DaemonStore:
    def __init__(
        self, path: Path, retention: Retention, push: PushSettings | None, http: "HttpServer | None"
    ) -> None:
        """Imports modules, so call it before giving up root."""
        self._path, self._retention, self._http = path, retention, http
        os.nice(max(-os.nice(0), 0))  # queries must not outrank the targets
        self._pusher = None
        if push:
            import encodings.idna  # noqa: F401

            from ebpfprof.server.push import Pusher

            self._pusher = Pusher(push, path, warn)

    def write_all(
        self, records: Iterable[Record], send: Callable[..., None], *, force: bool
    ) -> Path | None:
        """Stores the records until they end. Returns where the store is, if it has finished."""
        store = Store(self._path, self._retention, warn, force=force)
        progress, renewing = None, False
        with contextlib.ExitStack() as cleanup:
            cleanup.callback(lambda: store.close() if progress else store.discard())
            if self._http:
                cleanup.callback(self._http.stop)
            # The root process starts now, and holds its records until we are ready for them.
            send(resume=store.resume)
            store.make_room()
            for record in records:
                if renewing and isinstance(record, Progress):
                    record = Progress(record.time_ns)  # Readers must not see a renewal as an end.
                store.write(record)
                if isinstance(record, Progress):
                    if progress is None:
                        self._start_services(cleanup, send, store.resume.time_ns)
                    progress = record
                if store.wants_new_run and not renewing:
                    renewing = True
                    send(renew=True)
        return store.ended_at if progress and progress.finished else None

    def _start_services(
        self, cleanup: contextlib.ExitStack, send: Callable[..., None], now: int
    ) -> None:
        """Call it once this run is in the file, or the metrics would show the previous run."""
        if self._http:
            self._http.state.switch = lambda switch: send(switch=switch)
            self._http.state.pusher = self._pusher
            self._http.start()
        if self._pusher:
            if self._http:
                self._pusher.start(self._http.state.reading, now)
            else:
                self._pusher.start(partial(_refreshed, Recording(self._path)), now)
            cleanup.callback(self._pusher.stop)


def _refreshed(recording: Recording) -> contextlib.AbstractContextManager[Recording]:
    recording.refresh()
    return contextlib.nullcontext(recording)
