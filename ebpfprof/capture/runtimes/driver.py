"""The base class for a runtime's part in the root process, and the objects that it works on."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeVar

from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.runtimes import Runtime
from ebpfprof.worker.job import Failure, Job
from ebpfprof.worker.jobs.detect_runtimes import Evidence

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context

R = TypeVar("R")


class Unsupported(Exception):
    """A build's frames cannot be read. The message is a clause that says why."""


@dataclass(eq=False)
class Build:
    """A runtime in one binary, which many processes may map."""

    runtime: Runtime
    binary: Binary
    evidence: Evidence
    version: str | None
    problem: str | None = None
    """Why its frames cannot be shown: one sentence with the cause, and the remedy if any."""

    @property
    def title(self) -> str:
        return " ".join(filter(None, (self.runtime.title, self.version)))

    @property
    def series(self) -> str:
        """The first two numbers of its version; empty if that is unknown."""
        return ".".join((self.version or "").split(".")[:2])


@dataclass(eq=False)
class Instance:
    """A runtime in one process image."""

    build: Build
    image: Image
    on_change: Callable[["Instance"], None]
    problems: dict[str, str] = field(default_factory=dict)
    """For each topic that is not observed (`frames`, `gc`), a sentence that says why."""

    def set_problem(self, topic: str, problem: str | None) -> None:
        """Puts the problem in the recording, or with None takes it back."""
        if self.problems.get(topic) != problem:
            if problem is None:
                del self.problems[topic]
            else:
                self.problems[topic] = problem
            self.on_change(self)


class Driver:
    """Follows one runtime. All methods run on the main loop and must not block it."""

    def __init__(self, runtime: Runtime, context: "Context") -> None:
        """Called when the first binary with one of the runtime's marks turns up."""
        self.runtime, self.context = runtime, context
        self._examining: set[Build] = set()

    def version(self, evidence: Evidence) -> str | None:
        """By default, the first match of the signature's `texts`."""
        return next(filter(None, evidence.texts), None)

    def load(self, build: Build) -> None:
        """Called once for each build. May raise Unsupported."""

    def examine(self, build: Build, job: Job[R], done: Callable[[R], None]) -> None:
        """Runs a job on the build's binary, and refuses the build if the job fails.

        The build gets no instances until the job has ended.
        """

        def finish(reply: R | Failure) -> None:
            self._examining.remove(build)
            if isinstance(reply, Failure):
                self.refuse(build, reply.reason)
            else:
                done(reply)

        self._examining.add(build)
        self.context.worker.submit(job, build.binary.files[:1], finish)

    def refuse(self, build: Build, why: str) -> None:
        name = build.title if build.version else f"This {self.runtime.title}"
        build.problem = f"{name} has native frames only: {why}."

    def is_loading(self, build: Build) -> bool:
        """Whether the build's instances must still wait."""
        return build in self._examining

    def begin(self, instance: Instance) -> None:
        """Called when a process turns out to have the runtime, by attach, fork, exec or dlopen."""

    def tick(self, now: int) -> None:
        """Called once a second, and once at the end of the run."""

    def end(self, instance: Instance) -> None:
        """Called a few seconds after the image has ended, when no more samples refer to it."""
