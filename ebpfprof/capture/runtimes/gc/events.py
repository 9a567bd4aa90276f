"""What can happen at a probe in any garbage collector. bpf/probes/gc_events.h acts on these.

Generation 0 is the youngest. A field that is None, or whose value is absent, is left out.
"""

from ebpfprof.capture.runtimes.gc.values import (
    Instruction,
    Operand,
    Value,
    constant,
    enumerator,
    memory_slot,
)


class Event:
    code: list[Instruction]


def _set(**fields: Operand | None) -> list[Instruction]:
    """Each keyword is a member of `enum gc_field`."""
    return [
        instruction
        for name, value in fields.items()
        if value is not None
        for instruction in (*constant(value).code, ("set", name))
    ]


SHARED = enumerator("gc_scope", "SHARED_SCOPE")
"""The scope of a pause that stops the whole process, and may end on another thread."""


class Stop(Event):
    """The program stops running. The pause counts for the oldest generation named during it.

    `scope` pairs a Stop with its Resume. A Stop of another scope within a pause is part of it.
    """

    def __init__(self, generation: Operand | None = None, scope: Operand = 0) -> None:
        self.code = _set(generation=generation, stop=scope)


class Resume(Event):
    """The program runs again. The stack here is the pause's cause, unless there was a Trigger.

    `deferred` says that the runtime had put the pause off until now, so that the stack is not its
    cause. One of the thread's allocation samples is blamed instead.
    """

    def __init__(
        self, generation: Operand | None = None, scope: Operand = 0, deferred: Operand | None = None
    ) -> None:
        self.code = _set(generation=generation, resume=scope, deferred=deferred)


class Cancel(Event):
    """The program was not stopped for a collection after all, so the pause is not counted."""

    def __init__(self, scope: Operand = 0) -> None:
        self.code = _set(cancel=scope)


class During(Event):
    """The pause that is under way works on this generation."""

    def __init__(self, generation: Operand) -> None:
        self.code = _set(generation=generation)


class Trigger(Event):
    """This stack causes the next shared pause; with `keep`, all of them until the next Trigger."""

    def __init__(self, keep: bool = False) -> None:
        self.code = _set(
            trigger=enumerator("gc_trigger", "KEEP_TRIGGER" if keep else "ONE_TRIGGER")
        )


class ThreadTrigger(Event):
    """This stack causes the thread's own next pause of this generation."""

    def __init__(self, generation: int) -> None:
        self.code = _set(trigger=enumerator("gc_trigger", "THREAD_TRIGGER") + generation)


class Start(Event):
    """Counts a collection, which may take any number of pauses."""

    def __init__(self, generation: Operand, count: Operand = 1) -> None:
        started = constant(generation)
        if isinstance(count, Value):
            started = started.when(count > 0)
        collections = constant(count).when(started + 1)
        self.code = _set(started=started, generation=started, collections=collections)


class End(Event):
    """A collection has finished."""

    def __init__(self, generation: Operand, reclaimed_objects: Operand | None = None) -> None:
        self.code = _set(ended=generation, reclaimed_objects=reclaimed_objects)


class Heap(Event):
    """The heap's size and its live part in bytes, after a collection or a resize."""

    def __init__(self, size: Operand | None = None, live: Operand | None = None) -> None:
        self.code = _set(heap_bytes=size, live_bytes=live)


class Allocate(Event):
    """An allocation sample, which is charged to this stack.

    `class_name` is the address of the name of the object's class. `limit` is the most bytes, or
    else objects, that the stack can stand for; the rest is `[skipped]`. `walk_gap_ns` is the CPU
    time between two stack walks under a budget, where the default would cost too much.
    """

    def __init__(
        self,
        bytes: Operand | None = None,
        objects: Operand | None = None,
        class_name: Operand | None = None,
        class_length: Operand | None = None,
        limit: Operand | None = None,
        walk_gap_ns: int | None = None,
    ) -> None:
        self.code = _set(bytes=bytes, objects=objects, class_name=class_name)
        self.code += _set(class_length=class_length, limit=limit, walk_gap=walk_gap_ns)


class Total(Event):
    """The runtime's own count of all that it has allocated. The profile is scaled to match it."""

    def __init__(self, bytes: Operand | None = None, objects: Operand | None = None) -> None:
        self.code = _set(total_bytes=bytes, total_objects=objects)


class Counted(Event):
    """For a runtime without a `Total`: what one heap has allocated since its last such event."""

    def __init__(self, bytes: Operand) -> None:
        self.code = _set(counted_bytes=bytes)


class Note(Event):
    """Two words for the observer's `digest`, or for the runtime's own BPF program."""

    def __init__(self, owner: Operand | None = None, extra: Operand | None = None) -> None:
        self.code = _set(owner=owner, extra=extra)


class Remember(Event):
    """Stores a value for `recall`."""

    def __init__(self, name: str, value: Operand, key: Operand = 0) -> None:
        self.code = [*constant(value).code, *constant(key).code, ("remember", memory_slot(name))]
