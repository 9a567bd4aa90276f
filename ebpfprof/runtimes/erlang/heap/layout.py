"""The BEAM's structures, from erts/emulator/beam, for 64-bit builds with the JIT compiler."""

from typing import NamedTuple

import numpy as np

WORD = 8

# In bytes, for Erlang/OTP 25 and 27, in `struct process` of erl_process.h.
_PROCESS = {
    "pid": (0, 0),
    "registration": (0x30, 0x20),
    "heap": (0x80, 0xC0),
    "heap_end": (0x88, 0xC8),
    "abandoned_heap": (0x90, 0xD0),
    "heap_words": (0x98, 0xD8),
    "inner_queue": (0x148, 0x138),
    "middle_queue": (0x160, 0x158),
    "queued": (0x188, 0x150),
    "waiting": (0x188, 0x178),
    "dictionary": (0x1A0, 0x198),
    "module": (0x1C0, 0x1B8),
    "function": (0x1C8, 0x1C0),
    "arity": (0x1D0, 0x1C8),
    "old_heap_end": (0x1F8, 0x1F0),
    "old_heap": (0x208, 0x200),
    "off_heap": (0x218, 0x208),
    "young_binary_words": (0x220, 0x210),
    "writable_binaries": (0x228, 0x218),
    "fragments": (0x230, 0x220),
    "fragment_words": (0x248, 0x238),
    "specific_data": (0x250, 0x240),
    "old_binary_words": (0x268, 0x258),
    "outer_queue": (0x290, 0x280),
    "arriving": (0x2A0, 0x290),
}


class Layout(NamedTuple):
    process: np.dtype[np.void]
    process_size_at: int
    """Where the process table has the size of a process."""
    counts_waiting: bool
    """The messages in the middle queue are counted apart from those in the inner one."""
    binary_tag: int
    """Of the term that refers to a large binary."""
    binary_word: int
    """Which word of that term points to the binary."""
    binary_header: int
    """Its last word is the binary's size."""


def _process(column: int, size: int) -> np.dtype[np.void]:
    offsets = [row[column] for row in _PROCESS.values()]
    formats = [np.int64] * len(offsets)
    return np.dtype(
        {"names": list(_PROCESS), "formats": formats, "offsets": offsets, "itemsize": size}
    )


LAYOUTS = {
    "25": Layout(
        _process(0, 0x308),
        0x110,
        counts_waiting=False,
        binary_tag=0x20,
        binary_word=3,
        binary_header=24,
    ),
    "27": Layout(
        _process(1, 0x2F8),
        0x128,
        counts_waiting=True,
        binary_tag=0x28,
        binary_word=1,
        binary_header=32,
    ),
}
