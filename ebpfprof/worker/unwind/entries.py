"""Finds a file's call frame information and splits it into CIEs and FDEs."""

import struct
from array import array
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.common.arrays import I64, U8, U64, Rows
from ebpfprof.worker.elf import encoding
from ebpfprof.worker.elf.encoding import Cursor, Malformed, integers, lebs
from ebpfprof.worker.elf.file import BadBinary, ElfFile, Section

MAX_SECTION = 256 << 20
MAX_CIE = 256
"""A CIE's program is run once for each of its FDEs. Compilers write some 30 bytes."""
MAX_SEARCH = 1 << 20
"""How many offsets are tried, in all, to find the next entry after a corrupt one."""
LONG_LENGTH = 0xFFFFFFFF

FDE = np.dtype(
    [
        ("start", "i8"),
        ("end", "i8"),
        ("program", "i4"),
        ("program_size", "i4"),
        ("cie_program", "i4"),
        ("cie_program_size", "i4"),
        ("code_factor", "i4"),
        ("data_factor", "i4"),
    ]
)


class Entries(NamedTuple):
    data: U8
    """The section, padded."""
    fdes: Rows
    """Of dtype FDE: sorted, disjoint, and inside executable segments."""


class Cie(NamedTuple):
    program: int
    program_size: int
    code_factor: int
    data_factor: int
    pointer_encoding: int
    augmented: bool


def eh_frame(elf: ElfFile) -> Entries | None:
    section = elf.section(".eh_frame", MAX_SECTION) or _eh_frame_by_segment(elf)
    return _entries(section, elf, is_eh=True) if section else None


def debug_frame(elf: ElfFile, debug: ElfFile | None) -> Entries | None:
    """The .debug_frame of a binary or of its debug file. A bad one is as good as none."""
    for file in (elf, debug):
        with suppress(BadBinary):
            if file and (section := file.section(".debug_frame", MAX_SECTION)):
                return _entries(section, elf, is_eh=False)
    return None


def function_ranges(elf: ElfFile, debug: ElfFile | None = None) -> tuple[U64, U64]:
    """The starts and ends of the FDEs: sorted, and disjoint."""
    starts = ends = np.zeros(0, np.int64)
    for section in filter(None, (eh_frame(elf), debug_frame(elf, debug))):
        starts = np.append(starts, section.fdes["start"])
        ends = np.append(ends, section.fdes["end"])
    starts, firsts = np.unique(starts, return_index=True)
    ends = ends[firsts]
    ends[:-1] = np.minimum(ends[:-1], starts[1:])
    return starts.astype(np.uint64), ends.astype(np.uint64)


def _eh_frame_by_segment(elf: ElfFile) -> Section | None:
    segment = elf.program_header("PT_GNU_EH_FRAME")
    if segment is None:
        return None
    index = Cursor(elf.read(segment.address, min(segment.size, MAX_SECTION)))
    try:
        version, pointer_encoding, count_encoding, table_encoding = index.take(4)
        bases = {encoding.PC_RELATIVE: segment.address + 4, encoding.DATA_RELATIVE: segment.address}
        address = index.pointer(pointer_encoding) + bases.get(pointer_encoding & 0x70, 0)
    except Malformed:
        return None
    size = MAX_SECTION
    # Nothing gives the section's size, but the search table leads to its last FDE.
    with suppress(Malformed):
        if table_encoding == encoding.DATA_RELATIVE | 11:
            table = np.frombuffer(index.take(8 * max(index.pointer(count_encoding), 0)), "<i4")
            last = segment.address + int(table[1::2].max(initial=-(1 << 31)))
            if last > address:
                size = min(size, last - address + 4 + Cursor(elf.read(last, 4)).integer(4))
    return Section(address, elf.read(address, size)) if version == 1 else None


def _entries(section: Section, elf: ElfFile, is_eh: bool) -> Entries:
    data = np.frombuffer(section.data + bytes(encoding.PADDING), np.uint8)
    fdes = _fdes(data, section.address, *_walk(section.data, is_eh))
    return Entries(data, _usable(fdes, elf))


def _fdes(data: U8, address: int, cies: list[Cie], found: I64) -> Rows:
    bodies, ends, numbers = found.T
    program, program_size, code_factor, data_factor, encodings, augmented = (
        np.array(cies, np.int32).reshape(-1, len(Cie._fields))[numbers].T
    )
    fdes = np.zeros(len(found), FDE)
    fdes["cie_program"], fdes["cie_program_size"] = program, program_size
    fdes["code_factor"], fdes["data_factor"] = code_factor, data_factor
    for pointer_encoding in {cie.pointer_encoding for cie in cies}:
        which = np.flatnonzero(encodings == pointer_encoding)
        kind = encoding.POINTER_TYPES[pointer_encoding & 15]
        at, width = bodies[which], np.dtype(kind).itemsize
        starts = integers(data, at, kind)
        if pointer_encoding & encoding.PC_RELATIVE:
            starts += at + address % (1 << 63)
        fdes["start"][which] = starts
        fdes["end"][which] = starts + integers(data, at + width, kind)
        skip, after = lebs(data, at + 2 * width)
        after += np.minimum(skip.view(np.uint64), MAX_SECTION).astype(np.int64)
        fdes["program"][which] = np.where(augmented[which], after, at + 2 * width)
    fdes["program_size"] = ends - fdes["program"]
    return fdes


def _usable(fdes: Rows, elf: ElfFile) -> Rows:
    starts, ends = fdes["start"], fdes["end"]
    inside = np.zeros(len(fdes), bool)
    for segment in elf.code_segments():
        inside |= (starts >= segment.address) & (ends <= segment.address + segment.size)
    # The FDE of a function that the linker discarded starts at 0.
    keep = np.flatnonzero(inside & (starts > 0) & (starts < ends) & (fdes["program_size"] >= 0))
    fdes = fdes[keep[np.argsort(starts[keep], kind="stable")]]
    fdes["end"][:-1] = np.minimum(fdes["end"][:-1], fdes["start"][1:])
    is_empty = fdes["start"] == fdes["end"]
    return fdes[~is_empty] if is_empty.any() else fdes


def _walk(data: bytes, is_eh: bool) -> tuple[list[Cie], I64]:
    """The CIEs, and for each FDE the offsets of its body and its end, and its CIE's number."""
    cies: list[Cie] = []
    numbers: dict[int, int] = {}
    found = array("q")
    header, size = struct.Struct("<II").unpack_from, len(data)
    at = previous = searched = 0
    while previous + 8 <= size and searched < MAX_SEARCH:
        if at + 8 <= size:
            length, identifier = header(data, at)
            body, end = at + 8, at + 4 + length
            if length == LONG_LENGTH and not is_eh and at + 20 <= size:
                length, identifier = struct.unpack_from("<QQ", data, at + 4)
                body, end = at + 20, at + 12 + length
            number = numbers.get(at + 4 - identifier if is_eh else identifier)
            if number is not None and body + 4 <= end <= size:
                found.extend((body, end, number))
                previous, at = at, end
                continue
            is_cie = identifier == 0 if is_eh else identifier & LONG_LENGTH == LONG_LENGTH
            if is_cie and body < end <= min(size, body + MAX_CIE):
                with suppress(Malformed):
                    cies.append(_cie(data[body:end], body))
                    numbers[at] = len(cies) - 1
                    previous, at = at, end
                    continue
        elif at == size:
            break
        # A terminator, or damage. The length that led here may be what is wrong, so look for the
        # next entry from just after the last good one's start.
        previous = at = previous + 1
        searched += 1
    rows = np.frombuffer(found, np.int64).reshape(-1, 3)
    return cies, rows[rows[:, 1] <= np.append(rows[1:, 0], size)]


def _cie(body: bytes, offset: int) -> Cie:
    cursor = Cursor(body)
    version = cursor.integer(1)
    augmentation = cursor.string()
    if version not in (1, 3, 4) or (version == 4 and cursor.take(2) != b"\x08\0"):
        raise Malformed
    code_factor, data_factor = cursor.leb(), cursor.leb(signed=True)
    return_register = cursor.integer(1) if version == 1 else cursor.leb()
    if return_register != ABI.dwarf.ra or not 0 < code_factor < 256 or abs(data_factor) >= 256:
        raise Malformed
    pointer_encoding = encoding.ABSOLUTE
    augmented = augmentation.startswith(b"z")
    if augmented:
        pointer_encoding = _pointer_encoding(augmentation, Cursor(cursor.take(cursor.leb())))
    elif augmentation not in (b"", b"S"):
        raise Malformed
    size = len(body) - cursor.at
    return Cie(offset + cursor.at, size, code_factor, data_factor, pointer_encoding, augmented)


def _pointer_encoding(augmentation: bytes, arguments: Cursor) -> int:
    for letter in augmentation[1:].decode("latin-1"):
        if letter == "R":
            found = arguments.integer(1)
            if found & ~encoding.PC_RELATIVE not in encoding.POINTER_TYPES:
                raise Malformed
            return found
        if letter == "P":
            arguments.pointer(arguments.integer(1))
        elif letter == "L":
            arguments.take(1)
        elif letter != "S":
            raise Malformed
    return encoding.ABSOLUTE
