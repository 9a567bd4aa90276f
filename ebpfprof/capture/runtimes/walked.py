"""The part that is the same for all interpreters whose frames the kernel walks."""

from collections.abc import Sequence
from functools import partial
from typing import ClassVar

import numpy as np

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.maps import pack
from ebpfprof.capture.runtimes.driver import Build, Driver, Instance
from ebpfprof.capture.stacks.words import frame_word, module_word
from ebpfprof.common.runtimes import Runtime
from ebpfprof.recording.model import ModuleKind
from ebpfprof.worker.jobs.code import FindSettings

OTHER_LAYOUT = "its structures are not laid out as in the usual builds"
_FAILURES_TO_JUDGE = 20


class InterpreterDriver(Driver):
    walker: ClassVar[str]
    """Its name in DEFINE_WALKER, which is also that of its struct of settings."""
    frame_members: ClassVar[tuple[str, ...]] = ("loop_start",)
    """Settings that are addresses in the binary, which the walker needs as frame words."""

    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime, context)
        self._builds = context.bpf.core.maps["runtime_builds"]
        self._walked: dict[Build, set[Instance]] = {}
        self._lock_frame = self.invent_frames([runtime.lock_frame], ModuleKind.MANAGED)

    def invent_frames(self, names: Sequence[str], kind: ModuleKind) -> int:
        """The word of the first of some frames that the kernel may put in a stack."""
        return module_word(self.context.modules.invent(self.walker, names.__getitem__, kind))

    def settings(self, build: Build) -> dict[str, int]:
        """All but those from `Hooks.find_settings`. May raise Unsupported."""
        raise NotImplementedError

    def load(self, build: Build) -> None:
        job = FindSettings(self.runtime.name, build.series)
        self.examine(build, job, partial(self._walk, build, self.settings(build)))

    def _walk(self, build: Build, settings: dict[str, int], located: dict[str, int]) -> None:
        """Has the kernel walk this build's frames, in every process that maps it."""
        settings |= located
        for member in settings.keys() & self.frame_members:
            settings[member] = frame_word(build.binary, settings[member])
        packed = pack(settings, self.context.bpf.core.types.struct(self.walker))
        words = np.frombuffer(packed.ljust(self._builds.value["settings"].itemsize, b"\0"), "u8")
        self._builds.put(build.binary.id, {"settings": words, "lock_frame": self._lock_frame})
        self._walked[build] = set()
        self.context.modules.add_language(
            build.binary, self.walker, self.runtime.name, build.series
        )
        self.context.layouts.add_walker(self.walker, build.binary, build.evidence.segments)

    def begin(self, instance: Instance) -> None:
        if instance.build not in self._walked:
            return
        self._walked[instance.build].add(instance)
        self.context.unwinder.republish(instance.image)
        walked = self.context.layouts.runtimes_in(instance.image.space)
        if all(each.binary is not instance.build.binary for each in walked):
            instance.set_problem(
                "frames",
                f"{instance.build.title} has native frames only in a process with another build "
                "of it.",
            )

    def tick(self, now: int) -> None:
        for build, instances in list(self._walked.items()):
            counts = self._builds.get(build.binary.id)
            failing = counts["failed"] >= max(_FAILURES_TO_JUDGE, counts["walked"])
            if failing:
                self.refuse(build, OTHER_LAYOUT)
                for instance in instances:
                    instance.set_problem("frames", build.problem)
            if failing or build.binary.fd is None:
                self._builds.delete(build.binary.id)
                self.context.layouts.remove_walkers(build.binary)
                del self._walked[build]

    def end(self, instance: Instance) -> None:
        self._walked.get(instance.build, set()).discard(instance)
