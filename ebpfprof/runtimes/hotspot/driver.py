"""Finds each JVM's code cache, and tells the kernel how to read it."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.memory import open_memory
from ebpfprof.capture.runtimes.driver import Build, Driver, Instance
from ebpfprof.capture.stacks.code import Language
from ebpfprof.capture.stacks.words import frame_format
from ebpfprof.common.arrays import U32, U64
from ebpfprof.common.runtimes import Runtime
from ebpfprof.common.symbols import NameSource
from ebpfprof.recording.model import Names
from ebpfprof.runtimes.hotspot import VARIABLE_PREFIX
from ebpfprof.runtimes.hotspot.jobs import CodeCache, FindCodeCache
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.perf_map import UNKNOWN_CODE

_PROMPT_ATTEMPTS = 40
"""A JVM makes its code cache some milliseconds after it is loaded. Later attempts wait a tick."""


@dataclass(eq=False)
class _Jvm:
    build: Build
    image: Image
    instance: Instance | None = None
    attempts: int = 0
    reading: bool = False
    settled: bool = False
    """Its code cache is known, or never will be."""
    problem: str | None = None


class HotSpotDriver(Driver):
    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime, context)
        self._table = context.bpf.core.maps["jvms"]
        self._first_code_word = 1 << context.bpf.core.types.enum("jvm_frame")["JVM_CODE_BIT"]
        self._jvms: dict[Image, _Jvm] = {}

    def load(self, build: Build) -> None:
        """The build is ready when those that run it already can have their frames named."""
        self.context.layouts.add_walker("hotspot", build.binary, build.evidence.segments)
        for image in self.context.images:
            if build.binary in image.space.binaries:
                self._follow(build, image)

    def is_loading(self, build: Build) -> bool:
        return any(jvm.reading for jvm in self._jvms.values() if jvm.build is build)

    def begin(self, instance: Instance) -> None:
        jvm, modules = self._follow(instance.build, instance.image), self.context.modules
        jvm.instance = instance
        self._set_problem(jvm, jvm.problem)
        modules.name_with(modules.anonymous(jvm.image), partial(self._name, jvm.image))

    def tick(self, now: int) -> None:
        for image, jvm in list(self._jvms.items()):
            if image.end is None:
                self._read(jvm)
            elif not jvm.reading:
                del self._jvms[image]
                if self.context.images.current(image.pid) not in self._jvms:
                    self._table.delete(image.pid)

    def _follow(self, build: Build, image: Image) -> _Jvm:
        jvm = self._jvms.setdefault(image, _Jvm(build, image))
        self._read(jvm)
        return jvm

    def _read(self, jvm: _Jvm) -> None:
        evidence, as_of = jvm.build.evidence, time.monotonic_ns()
        mapping = next((m for m in jvm.image.space.mappings if m.binary is jvm.build.binary), None)
        if jvm.reading or jvm.settled or jvm.image.end is not None or mapping is None:
            return
        if (memory := open_memory(jvm.image, mapping)) is None:
            return
        bias = mapping.bias_among(evidence.segments)
        variables = {
            n.removeprefix(VARIABLE_PREFIX): f.address + bias for n, f in evidence.found.items()
        }
        jvm.reading, jvm.attempts = True, jvm.attempts + 1
        try:
            job = FindCodeCache(variables)
            self.context.worker.submit(job, [memory], partial(self._found, jvm, as_of))
        finally:
            os.close(memory)

    def _found(self, jvm: _Jvm, as_of: int, reply: CodeCache | Failure | None) -> None:
        jvm.reading, jvm.settled = False, reply is not None
        if isinstance(reply, CodeCache):
            self._publish(jvm, as_of, reply)
        elif isinstance(reply, Failure):
            self._set_problem(jvm, f"HotSpot's compiled code has no names, because {reply.reason}.")
        elif jvm.attempts < _PROMPT_ATTEMPTS:
            self._read(jvm)

    def _publish(self, jvm: _Jvm, as_of: int, cache: CodeCache) -> None:
        if jvm.image.end is not None:
            return
        self.context.unwinder.republish(jvm.image)
        entry = np.zeros(1, self._table.value)
        try:
            entry["as_of"], entry["frame_pointers"] = as_of, cache.frame_pointers
            heaps = cache.heaps[: len(entry["heaps"][0])]
            entry["heaps"][0, : len(heaps)] = heaps
            for member, offset in cache.offsets.items():
                entry[member] = offset
            self._table.put(jvm.image.pid, entry.tobytes())
        except (OverflowError, ValueError):
            self._set_problem(
                jvm, "HotSpot's compiled code has no names: its tables make no sense."
            )
        except OSError:
            self._set_problem(jvm, "HotSpot's compiled code has no names: there are too many JVMs.")
        else:
            if not cache.frame_pointers:
                problem = "HotSpot's stacks end at their first compiled method: start it with"
                self._set_problem(jvm, f"{problem} {self.runtime.needs}, as `ebpfprof run` does.")

    def _set_problem(self, jvm: _Jvm, problem: str | None) -> None:
        jvm.problem = problem
        if problem and jvm.instance:
            jvm.instance.set_problem("frames", problem)

    def _name(
        self, image: Image, module: int, ids: U32, words: U64, done: Callable[[], None]
    ) -> None:
        """A frame that is still an address has no name: other code may lie there by now."""
        book, known = self.context.modules.code, words >= self._first_code_word
        codes = words[known] - np.uint64(self._first_code_word)
        language = Language(module, self.runtime.name, series="")
        book.expect(image, language, ids[known], codes << np.uint64(frame_format().POSITION_BITS))
        book.ask_for_names()
        if len(unknown := ids[~known]):
            chains = [[UNKNOWN_CODE]] * len(unknown)
            self.context.sink.emit(Names(module, NameSource.SYMTAB, unknown, chains))
        done()


DRIVER = HotSpotDriver
