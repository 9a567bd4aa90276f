"""The root process's end of the bounded queue to the server process."""

import contextlib
import os
import signal
import socket
from collections import deque
from typing import Self

from ebpfprof.common import wire
from ebpfprof.common.errors import UserError
from ebpfprof.recording.model import Record, Resume, Switch
from ebpfprof.server.process import Output, ServerMessage, run_server

MAX_BACKLOG_BYTES = 32 << 20


class ServerLink:
    def __init__(self, output: Output) -> None:
        """Forks. Call it before any thread starts."""
        self._channel, theirs = socket.socketpair()
        self.pid = os.fork()
        if not self.pid:
            run_server(theirs, output)
        theirs.close()
        self._pidfd = os.pidfd_open(self.pid)
        if output.listener:
            output.listener.close()
        self._answers = wire.Decoder[ServerMessage](ServerMessage)
        self._backlog = bytearray()
        self._resume: Resume | None = None
        self.has_run = False
        """The file holds a run, so other commands can read it."""
        self.renew = False
        """The store needs a new run, to let go of old stacks."""
        self.growing = False
        self.switches: deque[Switch] = deque()
        """What the user has asked for over HTTP, until `CollectorPolicy` takes it."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        """Sends the rest, and waits until the recording is closed and the report printed."""
        with contextlib.suppress(UserError) if failure else contextlib.nullcontext():
            self._close()

    def fileno(self) -> int:
        return self._channel.fileno()

    @property
    def behind(self) -> bool:
        return bool(self._backlog)

    @property
    def full(self) -> bool:
        """Stop reading the rings: the kernel then counts what it has to drop."""
        return len(self._backlog) > MAX_BACKLOG_BYTES

    def emit(self, record: Record) -> None:
        self._backlog += wire.encode(record)

    def send(self) -> None:
        """As much as the server takes without our waiting."""
        try:
            while self._backlog:
                del self._backlog[: self._channel.send(self._backlog, socket.MSG_DONTWAIT)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.listen()

    def wait_until_open(self) -> Resume:
        while self._resume is None:
            self.listen()
        return self._resume

    def listen(self) -> None:
        """Waits for the server's next message, and raises it if it is an error."""
        if not self._receive():
            raise UserError(
                "The process that writes the recording has died.",
                "The file holds what came before. `dmesg` tells if it ran out of memory.",
            )

    def abandon(self) -> None:
        """What it has committed stays readable."""
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    def _close(self) -> None:
        try:
            with contextlib.suppress(ConnectionError):
                self._channel.sendall(self._backlog)
                self._channel.shutdown(socket.SHUT_WR)
            while self._receive():
                pass
        finally:
            self._channel.close()
            status = os.waitpid(self.pid, 0)[1]
        if status:
            raise UserError(
                "The process that writes the recording failed.",
                "The file holds what came before; `ebpfprof report` reads it.",
            )

    def _receive(self) -> bool:
        """False once the server has gone."""
        try:
            data = self._channel.recv(1 << 16)
        except ConnectionError:
            return False
        for answer in self._answers.feed(data):
            if answer.cause:
                raise UserError(answer.cause, answer.remedy)
            self._resume = self._resume or answer.resume
            self.has_run |= answer.has_run
            self.renew |= answer.renew
            self.growing |= answer.growing
            if answer.switch:
                self.switches.append(answer.switch)
        return bool(data)
