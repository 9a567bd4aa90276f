"""What a language runtime is to the profiler, and what it has to work with."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol

from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.worker.jobs.detect_runtimes import Evidence, Signature

if TYPE_CHECKING:
    from ebpfprof.capture.context import Context


@dataclass(eq=False)
class Build:
    """A runtime in one binary, which many processes may map."""

    runtime: "Runtime"
    binary: Binary
    evidence: Evidence
    version: str | None = None
    problem: str | None = None
    """Why its frames cannot be shown: one sentence with the cause, and the remedy if any."""
    ready: bool = True
    """`Runtime.identify` clears it while a job of its own runs. Instances wait for it."""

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
    bias: int
    """An ELF address in the build's binary plus this is its address in the process."""
    problems: dict[str, str] = field(default_factory=dict)
    """What is not observed (`frames`, `gc`) and why. The report follows changes."""
    record: Callable[["Instance"], None] = lambda _: None
    """Tells the report at once, for a change that may come after the last tick."""

    def address(self, symbol: str) -> int:
        """Where one of the runtime's signature is in the process."""
        return self.build.evidence.found[symbol].address + self.bias


class Runtime(Protocol):
    """Subclass it to get the defaults. All methods run on the main loop and must not block it."""

    name: ClassVar[str]
    """As in `report --json`."""
    title: ClassVar[str]
    """As its users write it."""
    signature: ClassVar[Signature]
    needs: ClassVar[str | None] = None
    """The flags or variables that its frames need, for the report and `doctor` to name."""

    context: "Context"

    def __init__(self, context: "Context") -> None:
        """Called when the first binary with one of its marks turns up."""
        self.context = context

    @classmethod
    def prepare_command(cls, arguments: list[str], environment: dict[bytes, bytes]) -> None:
        """Adds what it `needs` to any command that `ebpfprof run` is about to start."""

    def identify(self, build: Build) -> None:
        """Fills in the version, and the problem of a build that is not supported."""

    def begin(self, instance: Instance) -> None:
        """A process image has the runtime, by attach, fork, exec or dlopen."""

    def tick(self, now: int) -> None:
        """Called once a second, and once at the end of the run."""

    def end(self, instance: Instance) -> None:
        """The image ended a few seconds ago, and no further sample will refer to it."""
