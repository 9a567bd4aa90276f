"""What the routes share: the listener, and the recordings behind one lock."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from ebpfprof.common.errors import UserError
from ebpfprof.recording.model import Switch
from ebpfprof.recording.reader import Recording
from ebpfprof.server.live_pages import LivePages
from ebpfprof.server.settings import Listener

if TYPE_CHECKING:
    from ebpfprof.server.push import Pusher

RecordingSource = Path | Recording
"""A path is opened by the first request, so that an unvisited server costs no memory."""


class ServerState:
    def __init__(
        self,
        listener: Listener,
        recording: RecordingSource,
        baseline: RecordingSource | None = None,
        switch: Callable[[Switch], None] | None = None,
        pusher: "Pusher | None" = None,
    ) -> None:
        """The recording need not exist yet. Only a daemon has a `switch` and a `pusher`."""
        self.listener, self.switch, self.pusher = listener, switch, pusher
        self.stopping = threading.Event()
        self.live_pages = LivePages()
        self._sources = {False: recording} | ({True: baseline} if baseline else {})
        # A reader is not thread-safe, and at most one query may slow the writer down.
        self._lock = threading.RLock()

    @property
    def has_baseline(self) -> bool:
        return True in self._sources

    @contextmanager
    def reading(self, *, baseline: bool = False) -> Iterator[Recording]:
        """Locks the recording, and reads what has been committed since the last call."""
        with self._lock:
            source = self._sources[baseline]
            if isinstance(source, Path):
                source = self._sources[baseline] = Recording.open(source)
            else:
                source.refresh()
            yield source

    def wait_for_live_pages(self) -> None:
        """If the run has ended, lets the open pages fetch its last update."""
        if self.live_pages:
            with suppress(UserError):
                with self.reading() as recording:
                    finished = recording.finished
                if finished:
                    self.live_pages.wait()

    def close(self) -> None:
        self.listener.close()
        if not self._lock.acquire(timeout=2):
            return
        for source in self._sources.values():
            if isinstance(source, Recording):
                source.close()
        self._lock.release()
