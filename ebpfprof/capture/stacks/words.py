"""The 64-bit words in which the kernel sends frames: see bpf/include/records.h."""

import functools
from types import SimpleNamespace

import numpy as np

from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.common.arrays import U64, Bools


@functools.cache
def frame_format() -> SimpleNamespace:
    """The members of `enum frame_format`. Each tag is shifted to its place in a word."""
    members = types_of("core").enum("frame_format")
    shift = members.pop("FRAME_TAG_SHIFT")
    return SimpleNamespace(
        FRAME_ADDRESS_BITS=members.pop("FRAME_ADDRESS_BITS"),
        **{
            name.removeprefix("FRAME_"): np.uint64(n << shift) if name.startswith("FRAME_") else n
            for name, n in members.items()
        },
    )


def frame_word(binary: Binary, address: int) -> int:
    return module_word(binary.id) | address % module_word(1)


def module_word(module: int) -> int:
    return module << int(frame_format().FRAME_ADDRESS_BITS)


def is_interpreted(words: U64) -> Bools:
    found: Bools = (words >= frame_format().INTERPRETED) & (words < frame_format().NOTE)
    return found
