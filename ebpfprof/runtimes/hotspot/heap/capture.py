"""Gets one view of a heap whose objects keep moving.

The old generation is read first, at leisure. Then, between two collections, come the roots, the old
objects' references to young ones, and the young objects. If a collection interrupts that part, it
is done again at once, when eden is almost empty.
"""

import contextlib
import time

import numpy as np

from ebpfprof.runtimes.hotspot.heap.batch import Batch
from ebpfprof.runtimes.hotspot.heap.classes import Classes
from ebpfprof.runtimes.hotspot.heap.copy import Copy
from ebpfprof.runtimes.hotspot.heap.objects import objects_at
from ebpfprof.runtimes.hotspot.heap.old import OldGeneration
from ebpfprof.runtimes.hotspot.heap.roots import RootSlots, RootValues
from ebpfprof.runtimes.hotspot.heap.spaces import Counts, Spaces, read_counts, read_spaces
from ebpfprof.runtimes.hotspot.heap.young import Moved, YoungGeneration
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import PIECE_BYTES
from ebpfprof.worker.snapshot.spans import Spans

_LARGEST_COPY = 32 << 20
_MOST_SETBACKS = 40
_MOST_READINGS = 4
"""How often the old generation may be read in all."""
_USUAL_UNKNOWN = 0.02
"""Dead objects may outlast their class."""
_POLL_SECONDS = 0.002
_MOST_POLLS = 5000


class Capture:
    def __init__(self, classes: Classes) -> None:
        self._classes, self._vm = classes, classes.vm
        self._old, self._roots = OldGeneration(classes), RootSlots(classes)
        self._polls = 0

    def take(self) -> tuple[list[Batch], RootValues]:
        setbacks = 0
        while setbacks < _MOST_SETBACKS:
            counts = self._between_collections()
            spaces = self._spaces()
            if read_counts(self._vm) != counts:
                setbacks += 1
            elif self._old.read(spaces.old, counts):
                with contextlib.suppress(Moved):
                    return self._finish(counts, spaces)
                setbacks += 1
            pieces = spaces.old.size // PIECE_BYTES + len(spaces.old) + _MOST_SETBACKS
            if self._old.pieces_read > _MOST_READINGS * pieces:
                break
        raise Unreadable("its collector moved the objects again and again while they were read")

    def _between_collections(self) -> Counts:
        while (counts := read_counts(self._vm)).collecting:
            self._polls += 1
            if self._polls > _MOST_POLLS:
                raise Unreadable("its collector ran for most of the time")
            time.sleep(_POLL_SECONDS)
        return counts

    def _spaces(self) -> Spaces:
        memory, spaces = self._vm.memory, read_spaces(self._classes)
        for start, end in spaces.used | Spans(spaces.humongous, spaces.humongous + 8):
            if (region := memory.region_at(start)) is None or region.end < end:
                memory.refresh()  # The heap may have grown.
                return read_spaces(self._classes)
        return spaces

    def _finish(self, counts: Counts, before: Spaces) -> tuple[list[Batch], RootValues]:
        """Pointers are read before what they point to, so that none is to a newer object."""
        classes, vm = self._classes, self._vm

        def unmoved() -> bool:
            return read_counts(vm) == counts

        roots, from_old = self._roots.read(), self._old.young_references()
        now = self._spaces()
        # A large array may have gone straight to the old generation meanwhile.
        survivors = (now.survivors | now.old) - before.old
        eden, humongous = now.eden - before.old, now.humongous[~before.old.holds(now.humongous)]
        if survivors.size + eden.size <= _LARGEST_COPY:
            young = YoungGeneration(
                classes, Copy(vm.memory, [*survivors, *eden]), eden, lambda: True
            )
        else:
            young = YoungGeneration(classes, vm.memory, eden, unmoved)
        large = objects_at(classes, vm.memory, humongous, vm.end)
        if not unmoved():
            raise Moved
        young.read(survivors, np.append(from_old.targets, roots.all_objects()))
        old = [piece.batch for piece in self._old.pieces]
        unknown = before.old.size - sum(int(batch.sizes.sum(dtype=np.int64)) for batch in old)
        if unknown > _USUAL_UNKNOWN * now.used.size:
            vm.target.problems.append(
                f"{unknown / now.used.size:.0%} of the heap of HotSpot belongs to no loaded class, "
                "so some objects may be missing, or may seem to be garbage."
            )
        return [*old, *young.batches, Batch.of(classes, vm.memory, large, [from_old])], roots
