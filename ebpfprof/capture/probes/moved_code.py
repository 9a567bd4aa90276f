"""Keeps breakpoints out of code that a process may copy, as servers do to get huge pages.

The kernel does not know a breakpoint in the copy, and sends the process a SIGTRAP. Nothing can
catch the copy in time, so the breakpoint must not be there. docs/moved-code.md has the rules.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from weakref import WeakKeyDictionary

import msgspec

from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.capture.process.images import Image, Images
from ebpfprof.capture.process.moved_text import MovedText
from ebpfprof.capture.sink import as_text
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.movers import FindMover, MoverSigns

_START_UP_NS = 5 * SECOND
_START_UP_CPU_NS = SECOND
_BEFORE_EXEC_NS = 30 * MILLISECOND
_AFTER_MOVE_NS = SECOND // 2
"""The wait after a move, since some programs move their code piece by piece."""

_C_LIBRARY = re.compile(r"libc(-[\d.]+)?\.so(\.6)?|ld-musl.*")
"""glibc's loader maps it after the preloaded libraries."""
_SYSTEM = re.compile(rf"{_C_LIBRARY.pattern}|(ld-|libpthread).*\.so.*")
_STOCK = any_runtime(lambda each: each.code_moving.executables)
_COMPILERS = any_runtime(lambda each: each.code_moving.compilers)
_HIDDEN_SETTINGS = any_runtime(lambda each: each.code_moving.hidden_settings)
_PRELOADS = re.compile(r"LD_PRELOAD=([^\0]+)")

_MOVED = "it has moved its code to other pages, where the kernel sets no breakpoint"
_SWITCHED_ON = "it was told to move its code to huge pages, where a breakpoint would kill it"
_UNSURE = (
    "{} may move code to other pages, and a breakpoint in the copy would kill the process; if it "
    "never does, set EBPFPROF_CODE_STAYS=1"
)
_STARTING = (
    "a program may copy its code to huge pages then, and a breakpoint in the copy would kill it; "
    "if this one never does, set EBPFPROF_CODE_STAYS=1"
)


class Exclusion(msgspec.Struct, frozen=True):
    """Where one process must have no probes for now."""

    binaries: Collection[Binary] = ()
    moved: Mapping[Binary, list[range]] = {}
    reason: str = ""
    """Why, as a clause of a notice."""
    starting: bool = False
    """It ends with the process's start-up."""
    pending: bool = False
    """More is known in a moment. Until then no probe may be added."""

    def blocks(self, probe: Probe) -> bool:
        moved = self.moved.get(probe.binary, ())
        return probe.binary in self.binaries or any(probe.site.offset in each for each in moved)

    def sentence(self, what: str, image: Image) -> str:
        when = "during the start-up of" if self.starting else "in"
        return f"{what} not observed {when} {as_text(image.name)}: {self.reason}."


class _Process:
    def __init__(self, image: Image, images: Images, now: int) -> None:
        adopted = image.read_at == image.start
        age = procfs.age_nanoseconds(image.pid) if adopted else None
        self._born = image.start if age is None else now - age
        self._cpu_before = 0 if adopted else procfs.cpu_nanoseconds(image.pid)
        # An exec leaves an earlier image behind, but only for some seconds.
        first = images.at(image.pid, image.start - 1, now) is image and now - image.start < SECOND
        self.forked = first and not (image.read_at or image.expected)
        self._stays = False
        self.loaded = False
        """Its settings and the libraries that they preload have been read."""
        self.grown = False
        """Its start-up is over."""
        self.settings = ""
        self.moved: dict[Binary, MovedText] = {}

    def age(self, image: Image, now: int) -> None:
        self.grown = self.grown or (
            now - self._born >= _START_UP_NS
            or procfs.cpu_nanoseconds(image.pid) - self._cpu_before >= _START_UP_CPU_NS
        )

    def read_settings(self, image: Image) -> None:
        """Reads the arguments and variables. After an exec they are set once the code range is."""
        tid = image.any_thread
        if not self.settings and procfs.stat(tid).code:
            self.settings = procfs.read(tid, "cmdline") + procfs.read(tid, "environ")

    def may_be_about_to_exec(self, image: Image, now: int) -> bool:
        """Probes outlast an exec, so a fork must first have had the time for one."""
        if self.forked and not self._stays:
            pid = image.pid
            asleep = procfs.stat(pid).state == "S"
            has_run = asleep or procfs.cpu_nanoseconds(pid) > _BEFORE_EXEC_NS // 3
            waited = has_run and now - image.start >= _BEFORE_EXEC_NS
            self._stays = waited and not procfs.stat(pid).has_execed
        return self.forked and not self._stays


class MovedCodeGuard:
    def __init__(self, images: Images, worker: Worker) -> None:
        self._images, self._worker = images, worker
        self._trusting = os.environ.get("EBPFPROF_CODE_STAYS") == "1"
        self._signs: WeakKeyDictionary[Binary, MoverSigns | None] = WeakKeyDictionary()
        self._processes: WeakKeyDictionary[Image, _Process] = WeakKeyDictionary()
        self._timer: threading.Timer | None = None
        self.on_progress: list[Callable[[], None]] = []
        """Called on any thread, when a pending exclusion may have been decided."""

    def exclusion(
        self, image: Image, binaries: list[Binary], probed: Collection[Binary], expected: str
    ) -> Exclusion:
        """`binaries` has the executable first. `expected` has the settings of a command for which
        they were predicted."""
        probed = [b for b in binaries if b in probed and not _SYSTEM.fullmatch(b.name)]
        if not probed:
            return Exclusion()
        now = time.monotonic_ns()
        if image not in self._processes:
            self._processes[image] = _Process(image, self._images, now)
        process = self._processes[image]
        if not image.expected:
            process.age(image, now)
        moved = self._moved(process, image, probed, now)
        offsets = {binary: text.offsets for binary, text in moved.items()}
        settled = moved and all(now - text.changed_at > _AFTER_MOVE_NS for text in moved.values())
        if settled or self._trusting:
            return Exclusion((), offsets, _MOVED)
        if moved:
            return Exclusion(self._exposed(binaries, probed), offsets, _MOVED)
        return self._before_a_move(process, image, binaries, probed, expected, now)

    def _before_a_move(
        self,
        process: _Process,
        image: Image,
        binaries: list[Binary],
        probed: list[Binary],
        expected: str,
        now: int,
    ) -> Exclusion:
        if not (exposed := self._exposed(binaries, probed)):
            return Exclusion(pending=None in map(self._signs_of, probed))
        signs = {binary: found for binary in binaries if (found := self._signs_of(binary))}
        pending, main = len(signs) < len(binaries), signs.get(binaries[0], MoverSigns())
        if not image.expected:
            process.read_settings(image)
        settings = f"{expected}\0{process.settings}"
        if reason := _suspicion(binaries[0], signs, settings):
            return Exclusion(exposed, reason=reason)
        if process.grown:
            return Exclusion(pending=pending)

        movable = [binary for binary in exposed if binary in signs and signs[binary].large]
        during_start_up = partial(Exclusion, reason=_STARTING, starting=True)
        if not (main.ordinary or _STOCK.fullmatch(binaries[0].name)):
            return during_start_up(exposed if main.may_make_code else movable, pending=pending)
        switched = any(each.switch for each in signs.values())
        # A runtime with a switch forks only to exec, perhaps itself with other flags.
        unsure = switched and (process.forked or _HIDDEN_SETTINGS.search(settings))
        if unsure or any(signs[each].may_make_code for each in _preloaded(signs, settings)):
            return during_start_up(movable, pending=pending)
        if movable and not process.loaded:
            linked = any(_C_LIBRARY.fullmatch(binary.name) for binary in image.space.binaries)
            unseen = len(_preloaded(signs, settings)) < len(_preloads(settings))
            if unseen and (pending or not linked):
                return during_start_up(movable, pending=not image.expected)
            complete = expected or (process.settings and (linked or not main.dynamic))
            process.loaded = bool(complete) and not pending
        if movable and process.may_be_about_to_exec(image, now):
            self._wake_soon()
            return Exclusion(pending=True)
        return Exclusion(pending=pending or bool(movable and not process.loaded))

    def _exposed(self, binaries: list[Binary], probed: list[Binary]) -> list[Binary]:
        """What a mover in the process may copy."""
        return [
            binary
            for binary in probed
            if binary is binaries[0]
            or ((signs := self._signs_of(binary)) and (signs.large or signs.replaces_code))
        ]

    def _moved(
        self, process: _Process, image: Image, probed: list[Binary], now: int
    ) -> dict[Binary, MovedText]:
        mapped = image.space.binaries
        process.moved = {b: text for b, text in process.moved.items() if b.fd is not None}
        for binary in (binary for binary in probed if binary in mapped):
            if binary not in process.moved:
                process.moved[binary] = MovedText(image, binary, 0 if process.grown else now)
            process.moved[binary].check(image, now)
        return {binary: text for binary, text in process.moved.items() if text.offsets}

    def _signs_of(self, binary: Binary) -> MoverSigns | None:
        """None until the worker has replied."""
        if binary not in self._signs:
            self._signs[binary] = None
            if binary.fd is None or binary.path == VDSO or _SYSTEM.fullmatch(binary.name):
                self._signs[binary] = MoverSigns()
            else:
                job = FindMover(read_code=not _COMPILERS.fullmatch(binary.name))
                self._worker.submit(job, [binary.fd], partial(self._examined, binary))
        return self._signs[binary]

    def _examined(self, binary: Binary, reply: MoverSigns | Failure) -> None:
        # An executable that could not be read may be a runtime that was told to move its code.
        unknown = MoverSigns(large=True, may_make_code=True, replaces_code=".so" not in binary.name)
        self._signs[binary] = unknown if isinstance(reply, Failure) else reply
        self._progressed()

    def _wake_soon(self) -> None:
        if self._timer is None:
            self._timer = threading.Timer(_BEFORE_EXEC_NS / SECOND, self._timer_fired)
            self._timer.daemon = True
            self._timer.start()

    def _timer_fired(self) -> None:
        self._timer = None
        self._progressed()

    def _progressed(self) -> None:
        for listener in self.on_progress:
            listener()


def _suspicion(main: Binary, signs: dict[Binary, MoverSigns], settings: str) -> str:
    in_charge = [main, *_preloaded(signs, settings)]
    for binary, found in signs.items():
        if found.switch and re.search(found.switch, settings):
            return _SWITCHED_ON
        if found.replaces_code or (found.maps_files_as_code and binary in in_charge):
            return _UNSURE.format(as_text(binary.name))
    return ""


def _preloads(settings: str) -> set[str]:
    """Without their folders and versions, since they may be symbolic links."""
    paths = " ".join(_PRELOADS.findall(settings)).replace(":", " ").split()
    return {os.path.basename(path).partition(".so")[0] for path in paths}


def _preloaded(binaries: Iterable[Binary], settings: str) -> list[Binary]:
    names = tuple(_preloads(settings))
    return [binary for binary in binaries if binary.name.startswith(names)]
