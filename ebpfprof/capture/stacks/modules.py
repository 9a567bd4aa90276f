"""Announces modules to the recording, and has the worker name their frames."""

import posixpath
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import numpy as np

from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.symbols import KernelSymbols, text_address
from ebpfprof.capture.process.binaries import CROWDED_OUT, Binaries, Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.sink import RecordSink, as_text
from ebpfprof.capture.stacks.code import CodeBook, Language
from ebpfprof.capture.stacks.name_request import NameRequest
from ebpfprof.common.arrays import U32, U64
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.common.text import shorten
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Frames, Module, ModuleKind, Names
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.symbolize import Symbolized, SymbolizeKernel

KERNEL_MODULE = 1
_MAX_NAME_DELAY_NS = 5 * SECOND
_MAX_UNCLAIMED_BATCHES = 16

Symbolizer = Callable[[int, U32, U64, Callable[[], None]], None]
"""Gets a module, new frames' ids and addresses, and what to call once it has emitted `Names`."""


class Modules:
    def __init__(self, sink: RecordSink, binaries: Binaries, worker: Worker, bpf: Bpf) -> None:
        self.code = CodeBook(bpf.core, sink, worker)
        self._sink, self._binaries, self._worker = sink, binaries, worker
        self._kernel = KernelSymbols(bpf)
        self._announced: set[int] = set()
        self._anonymous: dict[Image, int] = {}
        self._unnamed: defaultdict[int, list[tuple[U32, U64]]] = defaultdict(list)
        self._naming: set[int] = set()
        self._asked: dict[int, tuple[int, int]] = {}
        self._namers: dict[int, Symbolizer] = {}
        self._unclaimed: dict[int, list[tuple[U32, U64]]] = {}
        self._interpreters: set[int] = set()
        self._language_modules: dict[str, int] = {}
        self._languages: dict[int, Language] = {}
        self._kernel_text: int | None = None

    @property
    def awaiting_names(self) -> set[int]:
        return {*self._naming, *self._unnamed, *self.code.naming}

    def anonymous(self, image: Image) -> int:
        """The module of an image's code outside any file."""
        if image not in self._anonymous:
            self._anonymous[image] = module = next(self._binaries.module_ids)
            self._unclaimed[module] = []
            self._sink.emit(Module(module, ModuleKind.MANAGED, "[anon]"))
        return self._anonymous[image]

    def invent(
        self, name: str, name_at: Callable[[int], str], kind: ModuleKind = ModuleKind.MANAGED
    ) -> int:
        """A module for frames that are not code, such as the classes of objects."""

        def symbolizer(module: int, ids: U32, addresses: U64, done: Callable[[], None]) -> None:
            symbols = [[Symbol(name_at(address))] for address in addresses.tolist()]
            self._sink.emit(Names(module, NameSource.DEBUG_INFO, ids, symbols))
            done()

        module = next(self._binaries.module_ids)
        self._sink.emit(Module(module, kind, name))
        self.name_with(module, symbolizer)
        return module

    def name_with(self, module: int, symbolizer: Symbolizer) -> None:
        """A runtime takes over the names of an anonymous module, or of a binary."""
        self._namers[module] = symbolizer
        if earlier := self._unclaimed.pop(module, None):
            self._unnamed[module] += earlier

    def mark_interpreter(self, binary: Binary) -> None:
        """Its frames fold away in stacks that have named managed frames."""
        self._interpreters.add(binary.id)
        if binary.id in self._announced:
            self._announce(binary)

    def fold_anonymous(self, image: Image) -> None:
        """For an interpreter with a JIT compiler, whose code its walked frames stand for."""
        self._sink.emit(Module(self.anonymous(image), ModuleKind.INTERPRETER, "[anon]"))

    def add_language(self, interpreter: Binary, name: str, runtime: str, series: str) -> None:
        """The frames that the kernel finds in this interpreter go to the module of that name."""
        if name not in self._language_modules:
            self._language_modules[name] = module = next(self._binaries.module_ids)
            self._sink.emit(Module(module, ModuleKind.MANAGED, name))
        self._languages[interpreter.id] = Language(self._language_modules[name], runtime, series)
        self.mark_interpreter(interpreter)

    def interpreted(self, image: Image, interpreter: int, ids: U32, places: U64) -> int:
        """The module of an interpreter's new frames, which get their names from the code book.

        Without an `interpreter`, they are generated code.
        """
        if (language := self._languages.get(interpreter)) is None:
            return self.anonymous(image)
        self.code.expect(image, language, ids, places)
        return language.module

    def in_kernel(self, addresses: U64) -> tuple[int, U64]:
        """Offsets from the kernel's text, so that a recording does not tell where that is."""
        if KERNEL_MODULE not in self._announced:
            self._announce_kernel()
        if self._kernel_text is None:
            return KERNEL_MODULE, np.zeros_like(addresses)
        return KERNEL_MODULE, addresses - np.uint64(self._kernel_text)

    def expect(self, frames: Frames) -> None:
        """Call before the frames are sent."""
        for module in np.unique(frames.modules).tolist():
            binary = self._binaries.by_id.get(module)
            if binary and module not in self._announced:
                self._announce(binary)
            own = frames.modules == module
            batch = frames.ids[own], frames.addresses[own]
            in_kernel = module == KERNEL_MODULE and self._kernel_text is not None
            if binary or in_kernel or module in self._namers:
                self._unnamed[module].append(batch)
            elif module in self._unclaimed:
                self._unclaimed[module] = [*self._unclaimed[module], batch][:_MAX_UNCLAIMED_BATCHES]

    def ask_for_names(self, now: int | None = None) -> None:
        """With the time, the few frames that a long-known binary still gains wait for company."""
        self.code.ask_for_names()
        self._mention_unread()
        for module in self._unnamed.keys() - self._naming:
            if now is not None and module not in self._namers and self._can_wait(module, now):
                continue
            ids, addresses = map(np.concatenate, zip(*self._unnamed.pop(module), strict=True))
            if symbolizer := self._namers.get(module):
                self._naming.add(module)
                symbolizer(module, ids, addresses, partial(self._naming.discard, module))
                continue
            binary, done = self._binaries.by_id.get(module), partial(self._named, module, ids)
            if module == KERNEL_MODULE and self._kernel_text is not None:
                self._naming.add(module)
                symbols = self._kernel.functions_at((addresses + self._kernel_text).tolist())
                self._worker.submit(SymbolizeKernel(addresses.tolist(), symbols), [], done)
            elif binary and binary.description and not self._overwritten(binary):
                self._naming.add(module)
                NameRequest(self._worker, binary, addresses, done).submit()

    def _mention_unread(self) -> None:
        """Even without a frame in them: their runtimes and allocators are missing too."""
        lacking = "There are no names, unwind tables, runtimes or probes for "
        for binary in self._binaries.by_id.values():
            if binary.copy and (problem := binary.copy.problem) and binary.copy.is_elf:
                self._sink.notice_about(
                    binary.path, f"remote.{problem}", lacking, f", because {problem}."
                )
        while self._binaries.crowded_out:
            self._sink.notice_about(
                self._binaries.crowded_out.pop(),
                "descriptors",
                lacking,
                f", because {CROWDED_OUT}. Raise its limit with `ulimit -n` or LimitNOFILE=.",
            )

    def hurry(self, image: Image) -> None:
        """It has ended, so its files may soon be overwritten, as by the next build."""
        for binary in image.space.binaries:
            self._asked.pop(binary.id, None)

    def _overwritten(self, binary: Binary) -> bool:
        if overwritten := binary.overwritten:
            binary.problem = "it was overwritten during the run"
            self._announce(binary)
        return overwritten

    def _can_wait(self, module: int, now: int) -> bool:
        first, last = self._asked.get(module, (now, 0))
        if now - last < min((now - first) // 2, _MAX_NAME_DELAY_NS):
            return True
        self._asked[module] = first, now
        return False

    def forget_image(self, image: Image) -> None:
        if module := self._anonymous.pop(image, None):
            self.forget_module(module)

    def forget_module(self, module: int) -> None:
        self._announced.discard(module)
        self._interpreters.discard(module)
        self._namers.pop(module, None)
        self._asked.pop(module, None)
        self._languages.pop(module, None)
        self._unclaimed.pop(module, None)

    def _named(self, module: int, ids: U32, reply: Symbolized | Failure) -> None:
        self._naming.discard(module)
        binary = self._binaries.by_id.get(module)
        if isinstance(reply, Failure):
            self._sink.notice_about(
                binary.path if binary else "the kernel",
                f"names.{reply.reason}",
                "Names in ",
                f" could not be read: {reply.reason}. The frames are shown as addresses.",
            )
        elif len(reply.symbols) == len(ids) and not (binary and self._overwritten(binary)):
            self._sink.emit(Names(module, reply.source, ids, reply.symbols))
            if binary:
                self._mention_shortfall(binary, reply)

    def _mention_shortfall(self, binary: Binary, names: Symbolized) -> None:
        if problem := names.problem:
            self._sink.notice_about(binary.name, f"names.{problem}", "In ", f", {problem}.")
        for unit in (*names.missing, *names.wanted):
            self._sink.notice_about(
                shorten(posixpath.join(unit.folder, unit.name), 200),
                "names.split",
                "Some code has no lines or inlined calls, because its split DWARF is missing or"
                " from another build: ",
                ". Put the .dwo files, or the binary's .dwp, beside the binary and record again.",
            )

    def _announce(self, binary: Binary) -> None:
        self._announced.add(binary.id)
        found = binary.description
        identity = (
            (found.build_id, found.debug_link, found.debug_link_crc) if found else ("", "", 0)
        )
        name, path = as_text(binary.name), as_text(binary.path)
        kind = ModuleKind.INTERPRETER if binary.id in self._interpreters else ModuleKind.NATIVE
        self._sink.emit(Module(binary.id, kind, name, path, *identity, binary.problem))

    def _announce_kernel(self) -> None:
        self._announced.add(KERNEL_MODULE)
        self._sink.emit(Module(KERNEL_MODULE, ModuleKind.KERNEL, "kernel"))
        self._kernel_text = text_address()
        if self._kernel_text is None:
            self._sink.notice(
                "kallsyms",
                "Kernel frames have no names, because /proc/kallsyms hides its addresses. "
                "`sysctl kernel.kptr_restrict=1` shows them to root.",
            )
