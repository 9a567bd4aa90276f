"""The server process: stores the records, answers HTTP and prints the report, without root."""

import contextlib
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import msgspec

from ebpfprof.common import privileges, wire
from ebpfprof.common.errors import UserError
from ebpfprof.common.files import close_all_except
from ebpfprof.common.stderr import warn
from ebpfprof.recording.model import Progress, Record, Resume, Switch
from ebpfprof.server.settings import Listener, PushSettings

if TYPE_CHECKING:
    from ebpfprof.recording.retention import Retention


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
    import numpy.ma  # noqa: F401  # numpy.unique would import it on first use.

    from ebpfprof.output import report
    from ebpfprof.recording.reader import Recording
    from ebpfprof.recording.writer import Writer

    for module in pkgutil.walk_packages(report.__path__, f"{report.__name__}."):
        importlib.import_module(module.name)
    account = privileges.sudo_caller()
    http = None
    if output.listener:
        from ebpfprof.server import installation
        from ebpfprof.server.http import HttpServer

        http = HttpServer(output.listener, output.path, account.uid if account else 0)
        # A daemon's first request may come after an upgrade has replaced the files.
        if output.retention or not installation.is_readable_by(account):
            http.load_app()
    store = None
    if output.retention:
        from ebpfprof.server.daemon_store import DaemonStore

        store = DaemonStore(output.path, output.retention, output.push, http)
    privileges.become(account)
    gc.freeze()
    gc.enable()

    def send(**fields: Any) -> None:
        # Even if the root process has gone, the records that it sent must still be read.
        with contextlib.suppress(ConnectionError):
            channel.sendall(wire.encode(ServerMessage(**fields)))

    if store:
        finished = store.write_all(_receive(channel), send, force=output.force)
    else:
        writer, progress = Writer(output.path, warn, force=output.force), None
        try:
            send()
            if http:
                http.start()
            for record in _receive(channel):
                writer.write(record)
                if isinstance(record, Progress):
                    progress = record
        finally:
            if http:
                http.stop()
            if progress:
                writer.close()
            else:
                writer.discard()
        if progress and not writer.ended_at:
            raise UserError(f"{output.path} is lost.", "Record again, in a folder that stays.")
        finished = writer.ended_at if progress and progress.finished else None
    if not finished:
        return
    try:
        with Recording.open(finished) as recording:
            if output.as_json:
                print(
                    json.dumps(report.Report(recording).document(), indent=2), file=output.report_to
                )
            else:
                report.Report(recording).show(output.report_to)
        output.report_to.flush()
    except BrokenPipeError:
        pass  # nobody reads it
    except OSError as error:
        raise UserError(
            f"Cannot print the report: {error.strerror}.",
            f"The recording is whole: `ebpfprof report {finished}` prints it.",
        ) from error


def _receive(channel: socket.socket) -> Iterator[Record]:
    decoder = wire.Decoder[Record](Record)
    with contextlib.suppress(ConnectionResetError):
        while data := channel.recv(1 << 20):
            yield from decoder.feed(data)
