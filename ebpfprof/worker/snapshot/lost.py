"""Takes a second look at the native blocks that no root reaches.

In a busy process most of them have only been freed, or their pointers have moved, while its memory
was read. A block that is lost stays allocated, cannot change, and gets no pointer to it.
"""

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.worker.snapshot.live import Live, tells_sizes
from ebpfprof.worker.snapshot.objects import NOWHERE, Objects, block_ends, slices
from ebpfprof.worker.snapshot.pointers import find_pointers, fixed_spans, root_spans, searched_spans
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target

_MOST_ASKED = 1 << 13
_MOST_PROBED = 128
_PROBED_BYTES = 128
_MIXER = 0x1E3779B97F4A7C15


class LostBlocks:
    def __init__(self, target: Target, objects: Objects, unreached: I64) -> None:
        self._target, self._objects, self._unreached = target, objects, unreached
        self._live, self._probes_left = Live(target, objects), _MOST_PROBED
        self._keys = self._read_keys()
        before = target.kept.pop(LostBlocks, None)
        self._is_first = before is None
        self._again = np.isin(self._keys, () if before is None else before)

    def doubtful(self) -> I64:
        if self._again.all():
            return self._unreached[:0]
        objects, unreached = self._objects, self._unreached
        doubts, sources, children = self._search()
        askable = objects.by_type(list(map(tells_sizes, objects.heaps)))[objects.types[unreached]]
        for place in np.flatnonzero(askable & ~self._again & ~doubts)[:_MOST_ASKED].tolist():
            doubts[place] = not self._live.size_now(int(objects.addresses[unreached[place]]))
        doubts |= self._read_keys() != self._keys
        doubts[children[doubts[sources]]] = True
        return unreached[doubts]

    def confirm(self, lost: Bools) -> I64 | None:
        """Those that were lost in the last snapshot too, if that is known. `lost` is by object."""
        own = lost[self._unreached]
        self._target.kept[LostBlocks] = self._keys[own]
        return None if self._is_first and own.any() else self._unreached[own & self._again]

    def _read_keys(self) -> I64:
        """Hashes of their addresses, sizes and first words."""
        objects, keys = self._objects, np.zeros(len(self._unreached), np.int64)
        for part in slices(len(keys)):
            addresses, sizes = (
                a[self._unreached[part]] for a in (objects.addresses, objects.sizes)
            )
            first, second = (
                self._target.memory.gather(addresses, "V16").view(np.int64).reshape(-1, 2).T
            )
            for column in (addresses, sizes.astype(np.int64), first, second * (sizes >= 16)):
                keys[part] = (keys[part] ^ keys[part] >> 29 ^ column) * _MIXER
        return keys

    def _search(self) -> tuple[Bools, I64, I64]:
        """Which of them something else points to now, and the pointers among them."""
        target, objects, unreached = self._target, self._objects, self._unreached
        starts, sizes = objects.addresses[unreached], objects.sizes[unreached].astype(np.int64)
        into = Spans(starts, block_ends(starts, sizes))
        roots = root_spans(target, objects) - (target.stacks - target.stacks_in_use)
        pointed = np.zeros(len(unreached), np.bool_)
        among = [np.zeros((2, 0), np.int32)]
        unlisted = [np.zeros((3, 0), np.int64)]
        fixed = fixed_spans(objects)
        for slots, values in find_pointers(
            target.memory, roots | searched_spans(target, objects), into
        ):
            children = starts.searchsorted(values, "right") - 1
            sources = objects.around(slots)
            places = unreached.searchsorted(sources).clip(max=len(unreached) - 1)
            inner = unreached[places] == sources
            pointed[children[((sources != NOWHERE) & ~inner) | roots.holds(slots)]] = True
            among.append(np.array([places[inner], children[inner]], np.int32))
            free = (objects.find(slots) == NOWHERE) & fixed.holds(slots)
            unlisted.append(np.array([slots[free], values[free], children[free]]))
            for slot, _, child in unlisted[-1].T[: self._probes_left].tolist():
                self._probes_left -= 1
                pointed[child] |= self._in_new_block(slot)
        slots, values, children = np.hstack(unlisted)
        pointed[children[target.memory.gather(slots) != values]] = True
        parents, children = np.hstack(among)
        return pointed, parents, children

    def _in_new_block(self, slot: int) -> bool:
        """Free memory has old pointers to lost blocks, which must not count."""
        starts = range(slot & -16, slot - _PROBED_BYTES, -16)
        return any(self._live.size_now(start) > slot - start for start in starts)
