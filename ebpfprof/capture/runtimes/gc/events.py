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

Event = list[Instruction]


def _set(**fields: Operand | None) -> Event:
    """Each keyword is a member of `struct gc_fields`."""
    return [
        instruction
        for name, value in fields.items()
        if value is not None
        for instruction in (*constant(value).code, ("set", name))
    ]


SHARED = enumerator("gc_scope", "SHARED_SCOPE")
"""The scope of a pause that stops the whole process, and may end on another thread."""


def stop(generation: Operand | None = None, scope: Operand = 0) -> Event:
    """The program stops running. The pause counts for the oldest generation named during it.

    `scope` pairs a `stop` with its `resume`. A stop of another scope within a pause is part of it.
    """
    return _set(generation=generation, stop=scope)


def resume(
    generation: Operand | None = None, scope: Operand = 0, deferred: Operand | None = None
) -> Event:
    """The program runs again. The stack here is the pause's cause, unless there was a `trigger`.

    `deferred` says that the runtime had put the pause off until now, so that the stack is not its
    cause. One of the thread's allocation samples is blamed instead.
    """
    return _set(generation=generation, resume=scope, deferred=deferred)


def cancel(scope: Operand = 0) -> Event:
    """The program was not stopped for a collection after all, so the pause is not counted."""
    return _set(cancel=scope)


def during(generation: Operand) -> Event:
    """The pause that is under way works on this generation."""
    return _set(generation=generation)


def trigger(keep: bool = False) -> Event:
    """This stack causes the next shared pause; with `keep`, all of them until the next trigger."""
    return _set(trigger=enumerator("gc_trigger", "KEEP_TRIGGER" if keep else "ONE_TRIGGER"))


def thread_trigger(generation: int) -> Event:
    """This stack causes the thread's own next pause of this generation."""
    return _set(trigger=enumerator("gc_trigger", "THREAD_TRIGGER") + generation)


def start(generation: Operand, count: Operand = 1) -> Event:
    """Counts a collection, which may take any number of pauses."""
    started = constant(generation)
    if isinstance(count, Value):
        started = started.when(count > 0)
    collections = constant(count).when(started + 1)
    return _set(started=started, generation=started, collections=collections)


def end(generation: Operand, reclaimed_objects: Operand | None = None) -> Event:
    """A collection has finished."""
    return _set(ended=generation, reclaimed_objects=reclaimed_objects)


def heap(size: Operand | None = None, live: Operand | None = None) -> Event:
    """The heap's size and its live part in bytes, after a collection or a resize."""
    return _set(heap_bytes=size, live_bytes=live)


def allocate(
    bytes: Operand | None = None,
    objects: Operand | None = None,
    class_name: Operand | None = None,
    class_length: Operand | None = None,
    limit: Operand | None = None,
    walk_gap_ns: int | None = None,
) -> Event:
    """An allocation sample, which is charged to this stack.

    `class_name` is the address of the name of the object's class. `limit` is the most bytes, or
    else objects, that the stack can stand for; the rest is `[skipped]`. `walk_gap_ns` is the CPU
    time between two stack walks under a budget, where the default would cost too much.
    """
    sample = _set(bytes=bytes, objects=objects, class_name=class_name, class_length=class_length)
    return sample + _set(limit=limit, walk_gap=walk_gap_ns)


def total(bytes: Operand | None = None, objects: Operand | None = None) -> Event:
    """The runtime's own count of all that it has allocated. The profile is scaled to match it."""
    return _set(total_bytes=bytes, total_objects=objects)


def counted(bytes: Operand) -> Event:
    """For a runtime without a `total`: what one heap has allocated since its last such event."""
    return _set(counted_bytes=bytes)


def note(owner: Operand | None = None, extra: Operand | None = None) -> Event:
    """Two words for the observer's `digest`, or for the runtime's own BPF program."""
    return _set(owner=owner, extra=extra)


def remember(name: str, value: Operand, key: Operand = 0) -> Event:
    """Stores a value for `recall`."""
    return [*constant(value).code, *constant(key).code, ("remember", memory_slot(name))]
