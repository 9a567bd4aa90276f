"""The worker process: imports everything, gives up root, then runs jobs on one thread a lane."""

import _thread
import ctypes
import gc
import importlib
import os
import pkgutil
import resource
import signal
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NoReturn

import numpy.ma  # noqa: F401  # numpy.unique would import it when it may be out of our reach.

from ebpfprof import arch
from ebpfprof.common import privileges, wire
from ebpfprof.common.files import close_all_except
from ebpfprof.common.runtimes import all_parts
from ebpfprof.worker.job import MAX_FILES, Failure, Job, Request, Settings, Success
from ebpfprof.worker.launch import load_file

_PACKAGES = ("ebpfprof.worker", "ebpfprof.arch")
_SNAPSHOTS = "ebpfprof.worker.snapshot."
_M_ARENA_MAX = -8
_MAX_REASON = 300
_MAX_PAUSE_SECONDS = 1.0

_libc = ctypes.CDLL(None)


def main(settings: Settings) -> NoReturn:
    gc.disable()
    _detach(settings.lanes)
    if hasattr(_libc, "mallopt"):
        _libc.mallopt(_M_ARENA_MAX, 1)  # An arena for each lane would keep twice the memory.
    privileges.die_with_parent(settings.parent)
    _preload(settings.job_files, settings.snapshots)
    if settings.snapshots:
        os.nice(max(-os.nice(0), 0))  # Long jobs must not outrank the targets.
    _confine(settings.memory_bytes)
    gc.freeze()
    gc.set_threshold(50_000)  # Replies are many small lists, with no cycles to find.
    gc.enable()
    # For when both lanes do run: the default of 5 ms would be paid at every numpy operation.
    sys.setswitchinterval(50e-6)
    kinds = {kind.__name__: kind for kind in _subclasses(Job)}
    urgent, slow = (socket.socket(fileno=lane) for lane in settings.lanes)
    precedence = _Precedence()
    threading.Thread(target=_serve, args=(urgent, kinds, precedence), daemon=True).start()
    _serve(slow, kinds, nullcontext())


class _Precedence:
    """Pauses the main thread's Python code while an urgent job runs on another thread.

    numpy lets go of the GIL at every operation, and a job that has to win it back each time takes
    five times as long. Python runs a signal's handler in the main thread, between two bytecodes.
    """

    def __init__(self) -> None:
        self._over = threading.Event()
        self._pausing = False
        self._over.set()
        signal.signal(signal.SIGUSR1, self._pause)

    def __enter__(self) -> None:
        self._over.clear()
        _thread.interrupt_main(signal.SIGUSR1)

    def __exit__(self, *_: object) -> None:
        self._over.set()

    def _pause(self, *_: object) -> None:
        if not self._pausing:  # Handlers nest, and the event's lock does not.
            self._pausing = True
            # Not for ever: the paused code may hold a lock that the urgent job needs.
            self._over.wait(_MAX_PAUSE_SECONDS)
            self._pausing = False


def _detach(lanes: list[int]) -> None:
    os.chdir("/")
    nothing = os.open(os.devnull, os.O_RDWR)
    for stream in (0, 1) if os.environ.get("EBPFPROF_DEBUG") else (0, 1, 2):
        os.dup2(nothing, stream)
    close_all_except(lanes)


def _preload(job_files: Sequence[str], snapshots: bool) -> None:
    all_parts("jobs")
    all_parts(arch.NAME)
    parts = all_parts("worker") + (all_parts("heap") + all_parts("watch") if snapshots else [])
    for parent in [*map(importlib.import_module, _PACKAGES), *parts]:
        for module in pkgutil.walk_packages(getattr(parent, "__path__", []), f"{parent.__name__}."):
            if snapshots or not module.name.startswith(_SNAPSHOTS):
                importlib.import_module(module.name)
    for number, path in enumerate(job_files):
        load_file(f"extra_jobs_{number}", path)


def _confine(memory_bytes: int) -> None:
    # When the host runs out of memory, we should go before the target does.
    with suppress(OSError), open("/proc/self/oom_score_adj", "wb") as score:
        score.write(b"1000")
    # RLIMIT_DATA leaves out read-only mappings of files, which may be of any size.
    for limit, value in ((resource.RLIMIT_DATA, memory_bytes), (resource.RLIMIT_CORE, 0)):
        with suppress(ValueError):  # The hard limit is lower already.
            resource.setrlimit(limit, (value, value))
    privileges.become(privileges.nobody() if os.geteuid() == 0 else None)


def _subclasses(kind: type[Job[Any]]) -> Iterator[type[Job[Any]]]:
    for child in kind.__subclasses__():
        yield child
        yield from _subclasses(child)


def _serve(
    lane: socket.socket, kinds: dict[str, type[Job[Any]]], turn: AbstractContextManager[None]
) -> NoReturn:
    status = 1
    try:
        decoder = wire.Decoder[Request](Request)
        files: list[int] = []
        while True:
            data, received, flags, _ = socket.recv_fds(lane, 1 << 16, MAX_FILES)
            if not data or flags & socket.MSG_CTRUNC:
                status = int(bool(data))
                break
            files += received
            for request in decoder.feed(data):
                with turn:
                    lane.sendall(_answer(request, files, kinds))
                while files:
                    os.close(files.pop())
                if hasattr(_libc, "malloc_trim"):
                    _libc.malloc_trim(0)
    finally:
        os._exit(status)  # Without this lane the process is of no use, whatever the other does.


def _answer(request: Request, files: list[int], kinds: dict[str, type[Job[Any]]]) -> bytes:
    try:
        (job,) = wire.Decoder[Job[Any]](kinds[request.kind]).feed(request.job)
        reply = wire.encode(Success(job.run(files)))
        if len(reply) <= wire.MAX_MESSAGE_BYTES:
            return reply
        reason = "the result is too large"
    except MemoryError:
        reason = "it needs more memory than the worker may use"
    except Exception as error:
        if os.environ.get("EBPFPROF_DEBUG") and not _is_ours(error):
            sys.excepthook(type(error), error, error.__traceback__)
        reason = str(error) if _is_ours(error) else f"{type(error).__name__}: {error}"
    return wire.encode(Failure(reason[:_MAX_REASON].encode(errors="replace").decode()))


def _is_ours(error: Exception) -> bool:
    """Our own exceptions have messages that are meant for the user."""
    return type(error).__module__.startswith("ebpfprof.")
