"""The event model: what can happen at a probe, whatever the collector's insides.

Generation 0 is the youngest. A field that is None, or whose value is absent, is left out.
"""

from dataclasses import dataclass
from typing import Protocol

from ebpfprof.capture.runtimes.gc.values import Instruction, Operand, Value, constant, memory_slot

# From bpf/probes/gc_events.h.
_SHARED_SCOPE = 0x100
_KEEP_TRIGGER, _THREAD_TRIGGER = 2, 3


class Event(Protocol):
    def code(self) -> list[Instruction]: ...


def _set(**fields: Operand | None) -> list[Instruction]:
    return [
        instruction
        for name, value in fields.items()
        if value is not None
        for instruction in (*constant(value).code, ("set", name))
    ]


@dataclass(frozen=True)
class _PauseEvent:
    generation: Operand | None = None
    scope: int = 0
    """Pairs a Stop with its Resume. A Stop of another scope within a pause is part of that one."""
    shared: bool = False
    """The pause is the process's, not the thread's, and may end on another thread."""

    def _code(self, field: str) -> list[Instruction]:
        return _set(generation=self.generation, **{field: self.scope + self.shared * _SHARED_SCOPE})


class Stop(_PauseEvent):
    """The program stops running. The pause counts for the oldest generation named in it."""

    def code(self) -> list[Instruction]:
        return self._code("stop")


@dataclass(frozen=True)
class Resume(_PauseEvent):
    """The program runs again. The stack here is the pause's cause, unless there was a Trigger."""

    deferred: Operand | None = None
    """The runtime put the pause off until this moment, so the stack here is not its cause. One of
    the thread's samples of allocation is blamed instead."""

    def code(self) -> list[Instruction]:
        return self._code("resume") + _set(deferred=self.deferred)


class Cancel(_PauseEvent):
    """The collector found nothing to do, so that was no pause."""

    def code(self) -> list[Instruction]:
        return self._code("cancel")


@dataclass(frozen=True)
class During:
    """The pause that is under way works on this generation."""

    generation: Operand

    def code(self) -> list[Instruction]:
        return _set(generation=self.generation)


@dataclass(frozen=True)
class Trigger:
    """This thread's stack is the cause of the process's next shared pause."""

    keep: bool = False
    """And of those after it, until the next Trigger."""

    def code(self) -> list[Instruction]:
        return _set(trigger=_KEEP_TRIGGER if self.keep else 1)


@dataclass(frozen=True)
class ThreadTrigger:
    """This thread's stack is the cause of its own next pause of this generation."""

    generation: int

    def code(self) -> list[Instruction]:
        return _set(trigger=_THREAD_TRIGGER + self.generation)


@dataclass(frozen=True)
class Start:
    """Counts a collection, which may take any number of pauses."""

    generation: Operand
    count: Operand = 1

    def code(self) -> list[Instruction]:
        generation, count = constant(self.generation), constant(self.count)
        if isinstance(self.count, Value):
            generation = generation.when(count > 0)
        return _set(
            started=generation, generation=generation, collections=count.when(generation + 1)
        )


@dataclass(frozen=True)
class End:
    generation: Operand | None = None
    reclaimed_bytes: Operand | None = None
    reclaimed_objects: Operand | None = None

    def code(self) -> list[Instruction]:
        return _set(
            ended=0 if self.generation is None else self.generation,
            reclaimed_bytes=self.reclaimed_bytes,
            reclaimed_objects=self.reclaimed_objects,
        )


@dataclass(frozen=True)
class Heap:
    """Bytes, after a collection or a resize."""

    size: Operand | None = None
    live: Operand | None = None

    def code(self) -> list[Instruction]:
        return _set(heap_bytes=self.size, live_bytes=self.live)


@dataclass(frozen=True)
class Allocate:
    """Weight for this stack."""

    bytes: Operand | None = None
    objects: Operand | None = None
    kind: Operand | None = None
    """The address of the class's name."""
    limit: Operand | None = None
    """The most bytes, or else objects, that this stack can stand for. The rest is `[skipped]`."""
    kind_length: Operand | None = None
    walk_gap_ns: int | None = None
    """CPU time between two stacks under a budget, where the default would cost too much."""

    def code(self) -> list[Instruction]:
        return _set(
            bytes=self.bytes,
            objects=self.objects,
            class_name=self.kind,
            class_length=self.kind_length,
            limit=self.limit,
            walk_gap=self.walk_gap_ns,
        )


@dataclass(frozen=True)
class Total:
    """The runtime's own count of all that it has allocated, which the profile is held to."""

    bytes: Operand | None = None
    objects: Operand | None = None

    def code(self) -> list[Instruction]:
        return _set(total_bytes=self.bytes, total_objects=self.objects)


@dataclass(frozen=True)
class Counted:
    """For a runtime without a `Total`: what one of its heaps has allocated since the last such
    event. The samples then share out the sum of these."""

    bytes: Operand

    def code(self) -> list[Instruction]:
        return _set(counted_bytes=self.bytes)


@dataclass(frozen=True)
class Note:
    """Two words for the observer's `digest`, or for its own BPF program."""

    owner: Operand | None = None
    extra: Operand | None = None

    def code(self) -> list[Instruction]:
        return _set(owner=self.owner, extra=self.extra)


@dataclass(frozen=True)
class Remember:
    """Stores a value for `recall`."""

    name: str
    value: Operand
    key: Operand = 0

    def code(self) -> list[Instruction]:
        operands = (*constant(self.value).code, *constant(self.key).code)
        return [*operands, ("remember", memory_slot(self.name))]
