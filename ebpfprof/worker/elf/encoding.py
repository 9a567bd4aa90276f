"""DWARF's encodings of numbers and pointers, read one at a time or at many offsets at once."""

import numpy as np

from ebpfprof.common.arrays import I64, U8
from ebpfprof.worker.elf.file import BadBinary

MAX_LEB = 10
PADDING = 64
"""Zero bytes after a buffer, so that reading a field at any offset inside it stays in bounds."""

ABSOLUTE, PC_RELATIVE, DATA_RELATIVE = 0x00, 0x10, 0x30
POINTER_TYPES = {0: "<i8", 2: "<u2", 3: "<u4", 4: "<i8", 10: "<i2", 11: "<i4", 12: "<i8"}
"""By the low four bits of a DW_EH_PE encoding."""


class Malformed(BadBinary):
    """One entry or expression cannot be read. The others are not affected."""

    def __str__(self) -> str:
        return "its debug info is corrupt"


class Cursor:
    def __init__(self, data: bytes, at: int = 0) -> None:
        self.data, self.at = data, at

    def more(self) -> bool:
        return self.at < len(self.data)

    def take(self, size: int) -> bytes:
        self.at += size
        if self.at > len(self.data):
            raise Malformed
        return self.data[self.at - size : self.at]

    def integer(self, size: int, signed: bool = False) -> int:
        return int.from_bytes(self.take(size), "little", signed=signed)

    def leb(self, signed: bool = False) -> int:
        value = 0
        for shift in range(0, 7 * MAX_LEB, 7):
            byte = self.take(1)[0]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value - (0x80 << shift) if signed and byte & 0x40 else value
        raise Malformed

    def string(self) -> bytes:
        if (end := self.data.find(b"\0", self.at)) < 0:
            raise Malformed
        return self.take(end + 1 - self.at)[:-1]

    def pointer(self, encoding: int) -> int:
        """The stored number, to which the caller adds the encoding's base."""
        if encoding & 15 not in POINTER_TYPES:
            raise Malformed
        kind = np.dtype(POINTER_TYPES[encoding & 15])
        return self.integer(kind.itemsize, signed=kind.kind == "i")


def integers(data: U8, offsets: I64, kind: str) -> I64:
    """Integers of one dtype at unaligned offsets."""
    count = len(data) - np.dtype(kind).itemsize + 1
    return np.ndarray((count,), kind, data, strides=(1,))[offsets].astype(np.int64)


def lebs(data: U8, offsets: I64, signed: bool = False) -> tuple[I64, I64]:
    """LEB128 numbers, cut to 64 bits, and the offsets after them."""
    values = data[offsets].astype(np.int64)
    sizes = np.ones(len(offsets), np.int64)
    longer = np.flatnonzero(values >= 0x80)
    values &= 0x7F
    for size in range(1, MAX_LEB):
        if len(longer) == 0:
            break
        byte = data[offsets[longer] + size].astype(np.int64)
        values[longer] |= (byte & 0x7F) << (7 * size)
        sizes[longer] += 1
        longer = longer[byte >= 0x80]
    if signed:
        spare = np.maximum(64 - 7 * sizes, 0)
        values = (values << spare) >> spare
    return values, offsets + sizes
