"""Names the roots, and puts them in the order that gives the most telling and lasting paths."""

from collections.abc import Callable

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.roots import RootValues
from ebpfprof.worker.snapshot.heap import Rank, Roots


def name_roots(classes: Classes, values: RootValues, types_of: Callable[[I64], I64]) -> list[Roots]:
    roles = np.array([each.role for each in classes.types])

    def static_name(number: int) -> str:
        owner, offset = int(values.static_classes[number]), values.static_offsets[number]
        fields = (f.name for f in classes.own_fields(owner) if f.static and f.offset == offset)
        return f"{classes.types[owner].name}.{next(fields, '(static field)')}"

    def statics(rank: Rank, chosen: Bools) -> Roots:
        return Roots(rank, static_name, np.flatnonzero(chosen), values.statics[chosen])

    def by_type(rank: Rank, kind: str, objects: I64) -> Roots:
        return Roots(
            rank, lambda n: f"({kind} {classes.types[n].name})", types_of(objects), objects
        )

    def together(name: str, objects: I64) -> Roots:
        return Roots(Rank.RUNTIME, lambda _: name, np.zeros(len(objects), np.int64), objects)

    own_statics = roles[values.static_classes] == Role.OWN
    # A field that names a class or a loader is not what keeps it loaded.
    holding = ~np.isin(values.statics, np.append(values.mirrors, values.loaders))
    local_roles = roles[types_of(values.locals)]
    return [
        statics(Rank.NAMED, holding & own_statics),
        by_type(Rank.THREAD, "thread", values.threads),
        statics(Rank.THREAD, holding & ~own_statics)._replace(tier=1),
        by_type(Rank.RUNTIME, "loader", values.loaders),
        together("the loaded classes", np.append(values.mirrors, values.constants)),
        together("JNI global references", values.jni_handles),
        together("the JVM's handles", values.vm_handles),
        # What a thread is working on just now must not take a structure from its lasting holder.
        by_type(Rank.RUNTIME, "local", values.locals[local_roles == Role.OWN])._replace(tier=1),
        by_type(Rank.RUNTIME, "local", values.locals[local_roles == Role.BUILTIN])._replace(tier=2),
        by_type(Rank.STACK, "local", values.locals[local_roles == Role.PLUMBING]),
        # Half of a native pointer may look like one of these.
        by_type(Rank.STACK, "local", values.compressed_locals)._replace(tier=1),
    ]
