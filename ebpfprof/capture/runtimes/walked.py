"""The part that is the same for all interpreters whose frames the kernel walks."""

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar

import numpy as np

from ebpfprof.capture.context import Context
from ebpfprof.capture.runtimes.driver import Build, Driver, Instance
from ebpfprof.capture.stacks.frames import module_word
from ebpfprof.common.arrays import U32, U64
from ebpfprof.common.runtimes import Runtime
from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording.model import ModuleKind, Names
from ebpfprof.worker.jobs.code import SymbolizeBytecode

OTHER_LAYOUT = "its structures are not laid out as in the usual builds"
_FAILURES_TO_JUDGE = 20


class InterpreterDriver(Driver):
    walker: ClassVar[str]
    """bpf/WALKER.h, with its `struct WALKER` and its member of `enum walker`."""

    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime, context)
        self._interpreters = context.bpf.core.maps["interpreters"]
        self._walked: dict[Build, set[Instance]] = {}
        self._lock_frame = self.invent_frames([runtime.lock_frame], ModuleKind.MANAGED)

    def invent_frames(self, names: Sequence[str], kind: ModuleKind) -> int:
        """The word of the first of some frames that the kernel may put in a stack."""

        def name(module: int, ids: U32, addresses: U64, done: Callable[[], None]) -> None:
            symbols = [[Symbol(names[address])] for address in addresses.tolist()]
            self.context.sink.emit(Names(module, NameSource.DEBUG_INFO, ids, symbols))
            done()

        return module_word(self.context.modules.invent(self.walker, name, kind))

    def walk(
        self, build: Build, settings: Mapping[str, int], name_code: type[SymbolizeBytecode]
    ) -> None:
        """Has the kernel walk this build's frames, in every process that maps it."""
        types = self.context.bpf.core.types
        own = np.zeros(1, types.struct(self.walker))
        for member, value in settings.items():
            own[member] = value
        entry = np.zeros(1, self._interpreters.value)
        entry["walker"] = types.enum("walker")[f"WALKER_{self.walker.upper()}"]
        entry["lock_frame"] = self._lock_frame
        self._interpreters.put(build.binary.id, own.tobytes() + entry.tobytes()[own.nbytes :])
        self._walked[build] = set()
        self.context.modules.add_language(build.binary, self.walker, name_code)
        self.context.layouts.interpret(build.binary, build.evidence.segments)

    def refuse(self, build: Build, why: str) -> None:
        name = build.title if build.version else f"This {self.runtime.title}"
        build.problem = f"{name} has native frames only: {why}."

    def begin(self, instance: Instance) -> None:
        if instance.build not in self._walked:
            return
        self._walked[instance.build].add(instance)
        self.context.unwinder.republish(instance.image)
        if self.context.layouts.interpreter_in(instance.image.space) is not instance.build.binary:
            instance.set_problem(
                "frames",
                f"{self.runtime.title} has native frames only in a process with another "
                "interpreter.",
            )

    def tick(self, now: int) -> None:
        for build, instances in list(self._walked.items()):
            counts = self._interpreters.get(build.binary.id)
            failing = counts["failed"] >= max(_FAILURES_TO_JUDGE, counts["walked"])
            if failing:
                self.refuse(build, OTHER_LAYOUT)
                for instance in instances:
                    instance.set_problem("frames", build.problem)
            if failing or build.binary.fd is None:
                self._interpreters.delete(build.binary.id)
                self.context.layouts.interpret(build.binary, None)
                del self._walked[build]

    def end(self, instance: Instance) -> None:
        self._walked.get(instance.build, set()).discard(instance)
