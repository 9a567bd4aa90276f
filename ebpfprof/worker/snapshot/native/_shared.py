"""What the readers of several allocators need."""

import numpy as np

from ebpfprof.common.arrays import I64, Bools
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.snapshot.objects import slices
from ebpfprof.worker.snapshot.target import Target

LARGEST_SEARCHED = 1 << 26
FRAGMENTED = (
    "Most of it shares pages with blocks in use, so no setting gives it back, though malloc will "
    "reuse it. Keep long-lived blocks apart from short-lived ones, as in a pool."
)


def constants(elf: ElfFile) -> bytes:
    """A binary's strings, among other things."""
    section = elf.section_header(".rodata")
    parts = [section] if section else elf.segments[:4]
    return b"".join(elf.read(part.address, min(part.size, LARGEST_SEARCHED)) for part in parts)


def not_read(target: Target, heap: str, what: str) -> None:
    problem = f"The heap of {heap} is damaged or changed too fast: {what} could not be read."
    if problem not in target.problems:
        target.problems.append(problem)


def compacted(column: np.ndarray, kept: Bools) -> np.ndarray:
    """As `column[kept]`, but in the column's own memory."""
    count = 0
    for part in slices(len(column)):
        values = column[part][kept[part]]
        column[count : count + len(values)] = values
        count += len(values)
    return column[:count]


def places(ordered: I64, wanted: I64) -> I64:
    """-1 for those that are missing."""
    if not len(ordered):
        return np.full(len(wanted), -1)
    found = ordered.searchsorted(wanted).clip(max=len(ordered) - 1)
    return np.where(ordered[found] == wanted, found, -1)
