"""Tells the objects that an extension has leaked from garbage, as the collector itself does.

Garbage is referred to only by other garbage. An object that no root reaches, and whose count is
higher than the references to it, has lost a reference that nobody will give back.
"""

from collections.abc import Mapping

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.snapshots import Role
from ebpfprof.runtimes.cpython.heap.interpreter import Interpreter
from ebpfprof.runtimes.cpython.heap.inventory import Inventory
from ebpfprof.runtimes.cpython.heap.types import BLOCK
from ebpfprof.runtimes.cpython.heap.words import NOTHING, among, read_rows
from ebpfprof.worker.snapshot.objects import slices

_IMMORTAL = 1 << 29
_COMPARED_WORDS = 8
_MIXER = 0x5851F42D4C957F2D


def find_leaked(
    python: Interpreter, inventory: Inventory, blocks: I64, pointers: I64, own: Mapping[int, int]
) -> Bools:
    """`own` counts the references of objects to themselves.

    An object that was made or moved while the heap was read seems leaked too. One that really is
    has the same contents in the next snapshot, since nothing can change it.
    """
    column, kept = python.types.column, python.target.kept
    before, suspects = kept.get(__name__, NOTHING), [NOTHING]
    selves, counted = np.array(sorted(own.items()), np.int64).reshape(-1, 2).T
    selves = inventory.blocks.addresses[inventory.blocks.find(selves)]
    found = among(selves, blocks)
    pointers[blocks.searchsorted(selves[found])] += counted[found]
    leaked = np.zeros(len(blocks), np.bool_)
    for part in slices(len(blocks)):
        indexes = inventory.blocks.find(blocks[part])
        numbers, objects = inventory.blocks.types[indexes], inventory.objects(indexes)
        rows = read_rows(python.memory, objects, _COMPARED_WORDS)
        counts = rows[:, 0] & 0xFFFFFFFF
        suspect = python.is_count(rows[:, 0].copy()) & (rows[:, 1] == column("address")[numbers])
        suspect &= (counts > pointers[part]) & (counts < _IMMORTAL)
        suspect &= column("role")[numbers] != Role.PLUMBING
        suspect |= (numbers == BLOCK) & (pointers[part] == 0)
        room = (
            blocks[part]
            + inventory.blocks.sizes[indexes]
            - objects
            - 8 * ~inventory.pools.holds(objects)
        )
        marks = blocks[part].copy()
        for word in range(_COMPARED_WORDS):
            marks = marks * _MIXER + rows[:, word] * (8 * word < room)
        suspects.append(marks[suspect])
        leaked[part] = suspect & among(marks, before)
    kept[__name__] = np.sort(np.concatenate(suspects))
    return leaked
