"""The server process: stores the records, answers HTTP and prints the report, without root."""

import contextlib
import gc
import json
import os
import signal
import socket
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn, TextIO

import msgspec

from ebpfprof.common import privileges, wire
from ebpfprof.common.errors import UserError
from ebpfprof.common.files import close_all_except
from ebpfprof.common.stderr import warn
from ebpfprof.recording.model import Progress, Record, Resume, Run, Switch
from ebpfprof.server.settings import Listener, PushSettings

if TYPE_CHECKING:
    from ebpfprof.recording.retention import Retention
    from ebpfprof.recording.writer import Writer
    from ebpfprof.server.http import HttpServer
    from ebpfprof.server.push import Pusher


@dataclass(frozen=True)
class Output:
    path: Path
    force: bool
    listener: Listener | None
    report_to: TextIO
    as_json: bool = False
    retention: "Retention | None" = None
    """Set if the file is a daemon's store."""
    push: PushSettings | None = None


class ServerMessage(msgspec.Struct):
    """Tells the root process that the file is open, or of an error, or of a daemon's request."""

    cause: str = ""
    remedy: str = ""
    resume: Resume = Resume()
    switch: Switch | None = None
    renew: bool = False
    has_run: bool = False
    """The file holds a run, so other commands can read it."""
    growing: bool = False
    """The report of `leaks` has a verdict of `growing`."""


def run_server(channel: socket.socket, output: Output) -> NoReturn:
    """Runs in a fork of the root process, and ends when that closes the channel or dies."""
    status = 1
    try:
        # These reach the whole process group. The root process decides when the run is over.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        listening = [output.listener.socket] if output.listener else []
        close_all_except(own.fileno() for own in (channel, *listening))
        _serve(channel, output)
        status = 0
    except UserError as error:
        with contextlib.suppress(OSError):
            channel.sendall(wire.encode(ServerMessage(error.cause, error.remedy)))
    except BrokenPipeError:
        status = 0  # the root process has given up
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _serve(channel: socket.socket, output: Output) -> None:
    # Imported here to keep them out of the root process, and before giving up root because only
    # root may be able to read the installation.
    from ebpfprof.output.report import Report
    from ebpfprof.recording.reader import Recording
    from ebpfprof.recording.writer import Writer
    from ebpfprof.server import installation
    from ebpfprof.server.http import HttpServer
    from ebpfprof.server.state import ServerState

    def send(message: ServerMessage) -> None:
        # Even if the root process has gone, the records that it sent must still be read.
        with contextlib.suppress(ConnectionError):
            channel.sendall(wire.encode(message))

    account, http, pusher = privileges.sudo_caller(), None, None
    if output.retention:
        from ebpfprof.recording.store import Store
        from ebpfprof.server.push import Pusher

        os.nice(max(-os.nice(0), 0))  # Queries must not outrank the targets.
        pusher = Pusher(output.push, output.path, warn) if output.push else None
    if output.listener:
        switch = (lambda asked: send(ServerMessage(switch=asked))) if output.retention else None
        state = ServerState(output.listener, output.path, None, switch, pusher)
        http = HttpServer(state, account.uid if account else 0)
    # A daemon's first request may come after an upgrade has replaced the files.
    if output.retention or not installation.is_readable_by(account):
        import ebpfprof.output.report.rich_text  # noqa: F401

        if http:
            http.load()
    privileges.become(account)
    gc.freeze()
    gc.enable()

    if output.retention:
        writer: Writer = Store(output.path, output.retention, warn, force=output.force)
    else:
        writer = Writer(output.path, warn, force=output.force)
    progress = _write_all(writer, _receive(channel), send, http, pusher)
    if progress and not writer.ended_at and not output.retention:
        raise UserError(f"{output.path} is lost.", "Record again, in a folder that stays.")
    if not (progress and progress.finished and writer.ended_at):
        return
    try:
        with Recording.open(writer.ended_at) as recording:
            report = Report(recording)
            if recording.run.command == "leaks":
                send(ServerMessage(growing=report.is_growing()))
            if output.as_json:
                print(json.dumps(report.document(), indent=2), file=output.report_to)
            else:
                report.show(output.report_to)
        output.report_to.flush()
    except BrokenPipeError:
        pass  # nobody reads it
    except OSError as error:
        raise UserError(
            f"Cannot print the report: {error.strerror}.",
            f"The recording is whole: `ebpfprof report {writer.ended_at}` prints it.",
        ) from error


def _write_all(
    writer: "Writer",
    records: Iterable[Record],
    send: Callable[[ServerMessage], None],
    http: "HttpServer | None",
    pusher: "Pusher | None",
) -> Progress | None:
    """Stores the records until they end, and closes the file. Returns the last `Progress`."""
    progress, renewing = None, False
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(lambda: writer.close() if progress else writer.discard())
        if http:
            cleanup.callback(http.stop)
        # The root process starts now, and holds its records until we are ready for them.
        send(ServerMessage(resume=writer.resume, has_run=writer.resume.time_ns > 0))
        writer.make_room()
        for record in records:
            if renewing and isinstance(record, Progress):
                record = Progress(record.time_ns)  # Readers must not see a renewal as an end.
            writer.write(record)
            if isinstance(record, Run):
                send(ServerMessage(has_run=True))
            if isinstance(record, Progress):
                # Only now is this run in the file. A daemon's metrics would show the previous one.
                if http and progress is None:
                    http.start()
                if pusher and progress is None:
                    pusher.start(writer.resume.time_ns, http.state.reading if http else None)
                    cleanup.callback(pusher.stop)
                progress = record
            if writer.wants_new_run and not renewing:
                renewing = True
                send(ServerMessage(renew=True))
    return progress


def _receive(channel: socket.socket) -> Iterator[Record]:
    decoder = wire.Decoder[Record](Record)
    with contextlib.suppress(ConnectionResetError):
        while data := channel.recv(1 << 20):
            yield from decoder.feed(data)
