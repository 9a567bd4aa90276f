"""How a runtime declares where its garbage collector is probed, and what happens there."""

from dataclasses import dataclass
from typing import ClassVar

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.runtimes.driver import Build, Instance
from ebpfprof.capture.runtimes.gc.events import Event
from ebpfprof.capture.runtimes.gc.values import Operand, Value, symbol
from ebpfprof.common.arrays import Rows
from ebpfprof.worker.jobs.sites import FindSites, Function, Site, Sites


class NotObserved(Exception):
    """This build's GC cannot be probed. The message is a clause that says why."""


@dataclass(frozen=True)
class Location:
    """One moment in a runtime's work. The compiler may have copied it to several instructions."""

    sites: tuple[Site, ...]

    def emits(
        self,
        *events: Event,
        when: Operand | None = None,
        hot: bool = False,
        always: bool = False,
        program: str = "on_gc_point",
    ) -> "Point":
        return Point(self, events, when, hot, always, program)


@dataclass(frozen=True)
class Point:
    """A location and its events, which happen only if `when` is None or true."""

    location: Location
    events: tuple[Event, ...]
    when: Operand | None
    hot: bool
    """It is also hit between collections, so the `managed` collector pays for it, after `gc`."""
    always: bool
    """It stays armed between windows."""
    program: str
    """The BPF program that runs. A runtime lists its own in `Runtime.gc_programs`."""


@dataclass(frozen=True)
class Plan:
    generations: tuple[str, ...]
    """The names of the generations, youngest first."""
    points: list[Point]
    allocation: str | None = None
    """What the managed profiles stand for, if that is not simply all allocation."""


class Locator:
    """Looks up what `search` found: the first of the names that exists, or else NotObserved."""

    def __init__(self, found: Sites) -> None:
        self.found = found

    def has(self, *names: str) -> bool:
        known = {marker.name for marker in self.found.markers}.union(self.found.symbols)
        return all(name in known or self.found.function(name) for name in names)

    def require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise NotObserved(otherwise)

    def entry(self, *names: str) -> Location:
        return Location((self._function(names).entry,))

    def exits(self, *names: str) -> Location:
        """The function's return instructions and tail calls."""
        if not (exits := self._function(names).exits):
            raise NotObserved(f"the ends of {names[0]} cannot be probed")
        return Location(tuple(end.site for end in exits))

    def marker(self, name: str) -> Location:
        sites = tuple(marker.site for marker in self.found.markers if marker.name == name)
        self.require(bool(sites), f"it has no {name} marker")
        return Location(sites)

    def number(self, name: str) -> int:
        self.require(name in self.found.symbols, f"its {name} was not found")
        return self.found.symbols[name]

    def symbol(self, name: str) -> Value:
        return symbol(self.number(name))

    def _function(self, names: tuple[str, ...]) -> Function:
        for name in names:
            if function := self.found.function(name):
                return function
        raise NotObserved(f"its {names[0]} was not found")


class Observer:
    """Describes the garbage collector of one build of a runtime."""

    remedy: ClassVar[str] = "use a build that is not stripped, or install its debug symbols"

    def __init__(self, build: Build, context: Context) -> None:
        self.build, self.context = build, context

    def search(self) -> FindSites:
        """The job that finds the functions, markers and symbols which `plan` needs."""
        raise NotImplementedError

    def plan(self, at: Locator) -> Plan:
        raise NotImplementedError

    def prepare(self, bpf: BpfObject) -> None:
        """Fills the maps of the runtime's own BPF programs. Called before points are armed."""

    def forget(self, bpf: BpfObject, pid: int) -> None:
        """Deletes an exited process from the maps of the runtime's own BPF programs."""

    def class_name(self, raw: bytes) -> str:
        return raw.decode(errors="replace")

    def digest(self, instance: Instance, rows: Rows) -> None:
        """Sees each batch of `struct gc_event`, for tables of the runtime's own."""
