"""Tests sampled blocks for pointers to them, where their allocator's heap cannot be read."""

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.common.snapshots import LOST, MAPPINGS, NO_HOLDER, Fate, Holder
from ebpfprof.worker.snapshot.pointers import find_pointers
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Target
from ebpfprof.worker.snapshot.variables import variable_name


def holders_of(target: Target, starts: I64, sizes: I64) -> list[Holder]:
    """One for each block, with no figures. A variable is named if it points to the block itself."""
    memory, order = target.memory, starts.argsort()
    firsts, ends = starts[order], (starts + sizes)[order]
    slot_of = np.zeros(len(starts), np.int64)
    variables = Spans.of(span for module in target.modules for span in module.spans)
    searched = memory.residency.anonymous - (target.stacks - target.stacks_in_use)
    for slots, values in find_pointers(memory, searched, Spans(firsts, ends)):
        blocks = firsts.searchsorted(values, "right") - 1
        outside = (slots < firsts[blocks]) | (slots >= ends[blocks])
        better = outside & ((slot_of[order[blocks]] == 0) | variables.holds(slots))
        slot_of[order[blocks[better]]] = slots[better]

    paths = np.where(slot_of, MAPPINGS, LOST).astype(object)
    for module in target.modules:
        if len(own := np.flatnonzero(module.spans.holds(slot_of))):
            names, numbers = module.variables_at(slot_of[own])
            paths[own] = np.array([variable_name(module, name) for name in names], object)[numbers]
    fates = (Fate.HELD if slot else Fate.LOST for slot in slot_of.tolist())
    return [Holder(p, NO_HOLDER, fate, 0, 0, 0, []) for p, fate in zip(paths, fates, strict=True)]
