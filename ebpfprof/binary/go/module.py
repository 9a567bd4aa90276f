"""Finds a Go binary's function table, and the runtime's `moduledata` that anchors it."""

import re
import struct
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np

from ebpfprof.binary.elf import BadBinary, ElfFile
from ebpfprof.binary.elf_records import own_relocations

GO_1_18, GO_1_20 = 0xFFFFFFF0, 0xFFFFFFF1
MAX_BYTES = 256 << 20
MAX_CANDIDATES = 16

_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_HEADER = re.compile(rb"[\xf0\xf1]\xff\xff\xff\0\0\x01\x08")
_R_X86_64_RELATIVE = 8
# Places of words in `moduledata`, from runtime/symtab.go.
_NAMES, _TEXT, _WORDS = 1, 22, 41
_FUNCTION_DATA = {GO_1_18: 38, GO_1_20: 40}


class GoModule(NamedTuple):
    table: bytes
    """From `pcHeader` on."""
    text: int
    """The address that functions' entries count from."""
    function_data: int
    """The address that their inlining trees count from."""


def is_go(elf: ElfFile) -> bool:
    sections = (*_SECTIONS, ".go.buildinfo")
    return any(map(elf.section_header, sections)) or any(n.owner == b"Go" for n in elf.notes())


def find_module(elf: ElfFile) -> GoModule:
    for address, table in islice(_tables(elf), MAX_CANDIDATES):
        magic, names = struct.unpack_from("<I28xQ", table.ljust(40, b"\0"))
        for words in _structures_pointing_at(elf, address):
            if len(words) == _WORDS and words[_NAMES] == address + names:
                return GoModule(table, words[_TEXT], words[_FUNCTION_DATA[magic]])
    raise BadBinary("it has no function table of Go 1.18 or later")


def _tables(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    if named := next(filter(None, map(elf.section_header, _SECTIONS)), None):
        if _HEADER.match(table := elf.contents(named, MAX_BYTES)):
            yield named.address, table
        return
    # An external linker merges the table of a position-independent program into other data.
    for address, data in _data(elf):
        for match in _HEADER.finditer(data):
            yield address + match.start(), data[match.start() :]


def _data(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """Writable data comes last in a file, and is the likeliest place."""
    for segment in elf.segments[::-1][:MAX_CANDIDATES]:
        if not segment.executable:
            yield segment.address, elf.read(segment.address, min(segment.size, MAX_BYTES))


def _structures_pointing_at(elf: ElfFile, address: int) -> Iterator[list[int]]:
    # lld leaves the pointers of a position-independent program to the loader.
    relocations = own_relocations(elf, _R_X86_64_RELATIVE, MAX_BYTES)
    places, values = relocations["slot"], relocations["addend"]
    for place in places[values == address][:MAX_CANDIDATES]:
        inside = places - place < 8 * _WORDS
        words = np.zeros(_WORDS, np.uint64)
        words[(places[inside] - place) // 8] = values[inside]
        yield words.tolist()
    pointer = re.compile(re.escape(struct.pack("<Q", address % 2**64)))
    for _, data in _data(elf):
        for match in islice(pointer.finditer(data), MAX_CANDIDATES):
            count = min(_WORDS, (len(data) - match.start()) // 8)
            yield list(struct.unpack_from(f"<{count}Q", data, match.start()))
