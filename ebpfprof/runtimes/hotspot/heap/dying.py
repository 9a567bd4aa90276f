"""Discounts the references that the JDK lets go of by itself after the next collection.

Until then its lists hold them, so where collections are rare they would pass for a leak.
"""

import numpy as np

from ebpfprof.runtimes.hotspot.heap.batch import Batch
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.copy import Source
from ebpfprof.worker.snapshot.spans import Spans

FINALIZER = "java.lang.ref.Finalizer"
_PAYLOADS = {
    "java.util.WeakHashMap$Entry": "value",
    "jdk.internal.ref.Cleaner": "thunk",
    "jdk.internal.ref.CleanerImpl$PhantomCleanableRef": "action",
    "java.io.FileCleanable": None,
    FINALIZER: None,
}


def discount_dying(classes: Classes, source: Source, eden: Spans, batches: list[Batch]) -> None:
    """One whose referent is garbage in eden loses its size and its payload. It stays in its list.

    The batches are those of the young generation, which list all in eden that may be alive.
    """
    vm, listed = classes.vm, None
    for name, payload in _PAYLOADS.items():
        number = classes.named(name)
        slot = classes.offset_of(name, payload) // 4 if payload else 0
        for batch in batches:
            if not len(places := np.flatnonzero(batch.types == number)):
                continue
            slots = vm.unpack(batch.addresses[places]) + classes.referent_offset
            referents = vm.decode(source.gather(slots, vm.oop))
            if not (in_eden := eden.holds(referents)).any():
                continue
            if listed is None:
                listed = np.sort(np.concatenate([each.addresses for each in batches]))
            wanted = vm.pack(referents[in_eden])
            dying = places[in_eden][listed.take(listed.searchsorted(wanted), mode="clip") != wanted]
            batch.sizes[dying] = 0
            batch.edges[:] = (
                each.only((each.slots != slot) | ~np.isin(each.owners, batch.addresses[dying]))
                for each in batch.edges
            )
