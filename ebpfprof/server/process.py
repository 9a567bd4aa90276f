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
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn, TextIO

import msgspec
import numpy.ma  # noqa: F401  # numpy.unique would import it when it may be out of our reach.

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
    """Makes the file a daemon's store."""
    push: PushSettings | None = None


class Answer(msgspec.Struct):
    """To the collector: when the file is open, if anything goes wrong, and a daemon's requests."""

    cause: str = ""
    remedy: str = ""
    resume: Resume = Resume()
    switch: Switch | None = None
    renew: bool = False


def run_server(channel: socket.socket, output: Output) -> NoReturn:
    """Runs in a fork of the collector, and ends when that closes the channel or dies."""
    status = 1
    try:
        # These reach the whole process group. The collector decides when the run is over.
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)
        listening = [output.listener.socket] if output.listener else []
        close_all_except(own.fileno() for own in (channel, *listening))
        _serve(channel, output)
        status = 0
    except UserError as error:
        with contextlib.suppress(OSError):
            channel.sendall(wire.encode(Answer(error.cause, error.remedy)))
    except BrokenPipeError:
        status = 0  # the collector has given up
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def _serve(channel: socket.socket, output: Output) -> None:
    # Everything is imported while we can still read an installation that is root's alone.
    from ebpfprof.output import report
    from ebpfprof.recording.reader import Recording
    from ebpfprof.recording.writer import Writer

    _import_all(report)
    account = privileges.sudo_caller()
    http = None
    if output.listener:
        from ebpfprof.server.http import HttpServer

        http = HttpServer(output.listener, output.path, account.uid if account else 0)
    keeper = None
    if output.retention:
        from ebpfprof.server.store_keeper import StoreKeeper

        keeper = StoreKeeper(output.path, output.retention, output.push, http)
    privileges.become(account)
    gc.freeze()
    gc.enable()

    def answer(**news: Any) -> None:
        with contextlib.suppress(ConnectionError):  # the records that it sent are still to be read
            channel.sendall(wire.encode(Answer(**news)))

    if keeper:
        finished = keeper.keep(_receive(channel), answer, force=output.force)
    else:
        writer, progress = Writer(output.path, warn, force=output.force), None
        try:
            answer()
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
    if finished:
        try:
            with Recording.open(finished) as recording:
                if output.as_json:
                    print(json.dumps(report.document(recording), indent=2), file=output.report_to)
                else:
                    report.render(recording, output.report_to)
            output.report_to.flush()
        except BrokenPipeError:
            pass  # nobody reads it
        except OSError as error:
            raise UserError(
                f"Cannot print the report: {error.strerror}.",
                f"The recording is whole: `ebpfprof report {finished}` prints it.",
            ) from error


def _import_all(package: ModuleType) -> None:
    for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        importlib.import_module(module.name)


def _receive(channel: socket.socket) -> Iterator[Record]:
    decoder = wire.Decoder[Record](Record)
    with contextlib.suppress(ConnectionResetError):
        while data := channel.recv(1 << 20):
            yield from decoder.feed(data)
