"""The driver for runtimes whose JIT compiler writes a perf map."""

import os
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ebpfprof.capture.process.perf_map_file import PerfMapFile, Untrusted
from ebpfprof.capture.runtimes.driver import Driver, Instance
from ebpfprof.common.arrays import I64, U32, U64
from ebpfprof.common.runtimes import Runtime
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording.model import Frames, Names
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.perf_map import UNKNOWN_CODE, JitSymbols, SymbolizeJit

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context

_SAMPLE_DELAY_NS = 1500 * MILLISECOND
"""A new frame was first sampled at most this long ago: frames are sent once a second."""


class JitDriver(Driver):
    def __init__(self, runtime: Runtime, context: "Context") -> None:
        super().__init__(runtime, context)
        self._symbolizers: dict[Instance, _MapSymbolizer] = {}

    def begin(self, instance: Instance) -> None:
        self._symbolizers[instance] = _MapSymbolizer(self, instance)

    def tick(self, now: int) -> None:
        for symbolizer in self._symbolizers.values():
            symbolizer.refresh()

    def end(self, instance: Instance) -> None:
        if symbolizer := self._symbolizers.pop(instance, None):
            symbolizer.close()


class _MapSymbolizer:
    """Names the sampled addresses of one process, and again whenever its map changes."""

    def __init__(self, driver: JitDriver, instance: Instance) -> None:
        self._driver, self._instance, self._context = driver, instance, driver.context
        self._file = PerfMapFile(instance.image)
        self._fd: int | None = None
        self._file_state = self._named_file_state = 0, 0
        """The map's size and mtime: now, and when the addresses were last named."""
        self._sizes = deque([(0, 0)])
        """The map's size at recent times. The first entry is older than any unnamed sample."""
        self._keep_sizes_until = 0
        self._ids: U32 = np.zeros(0, np.uint32)
        self._addresses: U64 = np.zeros(0, np.uint64)
        self._since: I64 = np.zeros(0, np.int64)
        """For each address, the size of the map before the address was first sampled."""
        self._symbols: list[Symbol | None] = []
        self._closed = False
        self._module = self._context.modules.anonymous(instance.image)
        self._context.modules.name_with(self._module, self._name)
        self._check_file()
        if instance.image.read_at and not self._context.events.counts.total():
            # We are attaching, and nothing has been sampled yet.
            self._sizes = deque([(0, self._file_state[0])])

    def refresh(self) -> None:
        self._check_file()
        if len(self._ids) and not self._closed and self._file_state != self._named_file_state:
            # Expecting one frame again makes `_name` run, and the end of the run waits for that.
            module = np.array([self._module], np.uint32)
            self._context.modules.expect(Frames(self._ids[:1], module, self._addresses[:1]))

    def close(self) -> None:
        self._closed = True
        self._file.close()
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None

    def _check_file(self) -> None:
        image = self._instance.image
        images, now = self._context.images, time.monotonic_ns()
        if images.knows(image.pid) and images.at(image.pid, now, now) is not image:
            self.close()  # After an exec, the file at that path is the next program's.
        if self._closed or not self._open():
            return
        assert self._fd is not None
        status = os.fstat(self._fd)
        if status.st_size < self._file_state[0]:
            self._refuse("it was cut short while it was in use")
            return
        self._file_state = status.st_size, status.st_mtime_ns
        if status.st_size != self._sizes[-1][1]:
            self._sizes.append((now, status.st_size))
        # A sample that waits for an unwind table may be of any age.
        if self._context.tables.loading:
            self._keep_sizes_until = now + 2 * _SAMPLE_DELAY_NS
        horizon = now - _SAMPLE_DELAY_NS if now > self._keep_sizes_until else 0
        while len(self._sizes) > 1 and self._sizes[1][0] < horizon:
            self._sizes.popleft()

    def _open(self) -> bool:
        try:
            self._fd = self._file.open() if self._fd is None else self._fd
        except Untrusted as reason:
            self._refuse(str(reason))
            return False
        if self._fd is not None:
            self._instance.set_problem("frames", None)
        return self._fd is not None

    def _report(self, problem: str) -> None:
        if not self._closed:
            self._instance.set_problem("frames", problem)

    def _refuse(self, reason: str) -> None:
        self._report(
            f"The perf map of {self._driver.runtime.title} is not used, because {reason}: remove "
            "/tmp/perf-PID.map and restart the program."
        )
        self.close()

    def _name(self, module: int, ids: U32, addresses: U64, done: Callable[[], None]) -> None:
        self._check_file()
        new, known = ~np.isin(ids, self._ids), len(self._ids)
        since = self._sizes[0][1]
        self._ids = np.append(self._ids, ids[new])
        self._addresses = np.append(self._addresses, addresses[new])
        self._since = np.append(self._since, np.full(new.sum(), since, np.int64))
        self._symbols += [None] * int(new.sum())
        self._name_from_map(known, done)

    def _name_from_map(self, known: int, done: Callable[[], None]) -> None:
        if self._fd is None:
            self._emit(known, [UNKNOWN_CODE] * (len(self._ids) - known))
            # A child between its fork and its exec has the runtime too, but never a map.
            if self._file.reachable and not self._file_state[0] and self._mostly_unnamed:
                runtime = self._driver.runtime
                self._report(
                    f"{runtime.title} wrote no perf map, so its compiled code has no names: start "
                    f"it with {runtime.needs}, as `ebpfprof run` does."
                )
            done()
            return
        first = known if self._file_state == self._named_file_state else 0
        self._named_file_state = self._file_state
        rewrites = self._driver.runtime.perf_map_rewrites or ()
        job = SymbolizeJit(self._module, self._addresses[first:], self._since[first:], rewrites)
        self._context.worker.submit(job, [self._fd], partial(self._receive_names, first, done))

    @property
    def _mostly_unnamed(self) -> bool:
        return 2 * self._symbols.count(UNKNOWN_CODE) > len(self._symbols)

    def _receive_names(
        self, first: int, done: Callable[[], None], reply: JitSymbols | Failure
    ) -> None:
        done()
        if isinstance(reply, Failure):
            self._refuse(reply.reason)
        elif len(reply.indexes) == len(self._ids) - first:
            self._emit(first, [reply.symbols[index] for index in reply.indexes.tolist()])

    def _emit(self, first: int, symbols: list[Symbol]) -> None:
        changed = {
            n: symbol for n, symbol in enumerate(symbols, first) if symbol != self._symbols[n]
        }
        for n, symbol in changed.items():
            self._symbols[n] = symbol
        if changed:
            chains = [[symbol] for symbol in changed.values()]
            ids = self._ids[list(changed)]
            self._context.sink.emit(Names(self._module, NameSource.SYMTAB, ids, chains))
