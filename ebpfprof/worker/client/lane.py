"""The root process's end of one connection to the worker: a queue, and one job in flight."""

import select
import socket
import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ebpfprof.common import wire
from ebpfprof.common.files import Identity
from ebpfprof.worker.client import descriptors
from ebpfprof.worker.job import Failure, Job, Request, reply_type

_READ_BYTES = 1 << 18
_READS_PER_TURN = 16


@dataclass
class Task:
    job: Job[Any]
    files: list[int]
    done: Callable[[Any], None]
    first: bool = False
    cache_path: Path | None = None
    interrupted: bool = False
    """The worker died under this job once, perhaps for another's fault. It now runs alone."""

    @property
    def subject(self) -> Hashable:
        """The same for tasks that do the same to the same files."""
        return type(self.job), *map(Identity.of, self.files)

    def close_files(self) -> None:
        while self.files:
            descriptors.release(self.files.pop())


class Lane:
    def __init__(self, epoll: select.epoll) -> None:
        self.queue: deque[Task] = deque()
        self.running: Task | None = None
        self._epoll = epoll
        self._socket: socket.socket | None = None
        self._decoder: wire.Decoder[Any] | None = None
        self._unsent = memoryview(b"")
        self._unsent_files: list[int] = []
        self._deadline = 0.0

    def connect(self) -> socket.socket:
        """Returns the worker's end."""
        self._socket, theirs = socket.socketpair()
        self._socket.setblocking(False)
        self._epoll.register(self._socket, select.EPOLLIN)
        return theirs

    def disconnect(self) -> Task | None:
        """Returns the job that was in flight."""
        if self._socket is not None:
            self._epoll.unregister(self._socket)
            self._socket.close()
        task = self.running
        self._socket = self._decoder = self.running = None
        self._unsent = memoryview(b"")
        return task

    def start_next(self) -> None:
        self.running = task = self.queue.popleft()
        kind = type(task.job)
        self._decoder = wire.Decoder(reply_type(kind))
        self._unsent = memoryview(wire.encode(Request(kind.__name__, wire.encode(task.job))))
        self._unsent_files = task.files
        self._deadline = time.monotonic() + kind.seconds

    @property
    def overdue(self) -> bool:
        return self.running is not None and time.monotonic() > self._deadline

    def send(self) -> None:
        """Send as much of the request as the socket takes."""
        if self._socket is None or not self._unsent:
            return
        try:
            while self._unsent:
                sent = socket.send_fds(self._socket, [self._unsent], self._unsent_files)
                self._unsent, self._unsent_files = self._unsent[sent:], []
                self._note_progress()
        except OSError:
            pass  # The socket is full, or the worker has gone and `receive` will say so.
        self._epoll.modify(self._socket, select.EPOLLIN | (select.EPOLLOUT if self._unsent else 0))

    def receive(self) -> tuple[Task, Any] | None:
        """The job and its outcome, once that is complete. Raises ConnectionError or WireError."""
        if self._socket is None:
            return None
        for _ in range(_READS_PER_TURN):
            try:
                data = self._socket.recv(_READ_BYTES)
            except BlockingIOError:
                break
            if not data:
                raise ConnectionResetError
            if self.running is None or self._decoder is None:
                raise wire.WireError("a reply that nothing asked for")
            self._note_progress()
            for reply in self._decoder.feed(data):
                task, self.running, self._decoder = self.running, None, None
                return task, reply if isinstance(reply, Failure) else reply.result
        return None

    def _note_progress(self) -> None:
        # The job is not to blame if it is we who were slow, or stopped, in the middle of a message.
        self._deadline = max(self._deadline, time.monotonic() + 1)
