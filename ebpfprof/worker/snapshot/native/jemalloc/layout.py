"""Finds jemalloc in a binary, and its tables in the process. It needs no symbols."""

import re
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import I64
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native._shared import constants

PAGE = 4096
"""jemalloc's own, which is chosen when it is built."""
MOST_REGIONS = PAGE // 8
NODE_BYTES = 8 << 18
"""Of the root of the radix tree from pages to extents, which is a variable, and of each leaf."""

_VERSION = re.compile(rb"((\d)\.(\d\d?)\.\d\d?)-\d+-g\w+\0")
_BIN_INFO = np.dtype([("size", "i8"), ("slab", "i8"), ("regions", "i4"), ("rest", "V20")])
_MOST_BINS = 64


class Layout(NamedTuple):
    """From `extent_structs.h`, and since 5.3 `edata.h`. The shifts are those of `e_bits`."""

    name: str
    state_shift: int
    class_shift: int
    counts_cached: bool
    """A tcache's bin has a count, and not a pointer to the top of its stack."""


_LAYOUTS = {(5, 1): (16, 18, True), (5, 2): (16, 18, True), (5, 3): (17, 20, False)}


class Bins(NamedTuple):
    """The small size classes."""

    sizes: I64
    slab_bytes: I64
    regions: I64


def find_layout(elf: ElfFile) -> Layout | None:
    last = elf.segments[-1]
    if elf.end - last.address - last.size < NODE_BYTES:
        return None
    text = constants(elf)
    if b"<jemalloc>: " not in text:
        return None
    version = _VERSION.search(text)
    if not version or not (known := _LAYOUTS.get((int(version[2]), int(version[3])))):
        which = f"it is version {version[1].decode()}" if version else "it has no version"
        raise Unreadable(f"{which}, and only 5.1 to 5.3 are known")
    return Layout(f"jemalloc {version[1].decode()}", *known)


def find_bins(memory: Memory, address: int, words: I64) -> Bins | None:
    """`bin_infos`, if it starts among these words. Its first row is that of 8 bytes."""
    for place in np.flatnonzero((words[:-1] == 8) & (words[1:] == PAGE))[:_MOST_BINS].tolist():
        rows = memory.array(address + 8 * place, _MOST_BINS, _BIN_INFO)
        sizes, slabs, regions = (rows[n].astype(np.int64) for n in ("size", "slab", "regions"))
        sound = (np.diff(sizes, prepend=0) > 0) & (regions > 0) & (regions <= MOST_REGIONS)
        count = int((sound & (sizes * regions == slabs)).argmin())
        # The large classes start at four pages, and there are four classes to each doubling.
        if count and sizes[count - 1] == 4 * PAGE - PAGE // 2:
            return Bins(sizes[:count], slabs[:count], regions[:count])
    return None
