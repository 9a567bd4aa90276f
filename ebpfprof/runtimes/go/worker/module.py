"""Finds a Go binary's function table, and the runtime's `moduledata` that anchors it."""

import re
import struct
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.elf.records import own_relocations

GO_1_20 = 0xFFFFFFF1
MAX_BYTES = 256 << 20
MAX_CANDIDATES = 16

_SECTIONS = (".gopclntab", ".data.rel.ro.gopclntab")
_HEADER = re.compile(rb"[\xf0\xf1]\xff\xff\xff\0\0\x01\x08")
# Places of words in `moduledata`, from runtime/symtab.go.
_NAMES, _FIRST_PC, _LAST_PC, _TEXT, _TEXT_END = 1, 20, 21, 22, 23
# `gofunc` is word 38 in Go 1.18, 40 from Go 1.20 and 43 in Go 1.27, which kept the magic number.
_FIRST_ANCHOR, _WORDS = 32, 64


class GoModule(NamedTuple):
    table: bytes
    """From `pcHeader` on."""
    text: int
    """The address that functions' entries count from."""
    anchors: Sequence[int]
    """One of these is the address that their inlining trees count from. So is that of types."""
    address: int = 0
    """Of `moduledata`."""


def is_go(elf: ElfFile) -> bool:
    sections = (*_SECTIONS, ".go.buildinfo")
    return any(map(elf.section_header, sections)) or any(n.owner == "Go" for n in elf.notes)


def find_module(elf: ElfFile) -> GoModule:
    for address, table in islice(_tables(elf), MAX_CANDIDATES):
        (names,) = struct.unpack_from("<32xQ", table.ljust(40, b"\0"))
        for place, words in _structures_pointing_at(elf, address):
            if len(words) > _FIRST_ANCHOR and words[_NAMES] == address + names and _has_text(words):
                return GoModule(table, words[_TEXT], words[_FIRST_ANCHOR:], place)
    raise BadBinary("it has no function table of Go 1.18 or later")


def _has_text(words: list[int]) -> bool:
    """If a new Go moves these words, every name would be another function's."""
    return 0 < words[_TEXT] <= words[_FIRST_PC] < words[_LAST_PC] <= words[_TEXT_END]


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


def _structures_pointing_at(elf: ElfFile, address: int) -> Iterator[tuple[int, list[int]]]:
    # lld leaves the pointers of a position-independent program to the loader.
    relocations = own_relocations(elf, ABI.relative_relocation, MAX_BYTES)
    places, values = relocations["slot"], relocations["addend"]
    for place in places[values == address][:MAX_CANDIDATES]:
        inside = places - place < 8 * _WORDS
        words = np.zeros(_WORDS, np.uint64)
        words[(places[inside] - place) // 8] = values[inside]
        yield int(place), words.tolist()
    pointer = re.compile(re.escape(struct.pack("<Q", address % 2**64)))
    for start, data in _data(elf):
        for match in islice(pointer.finditer(data), MAX_CANDIDATES):
            count = min(_WORDS, (len(data) - match.start()) // 8)
            yield start + match.start(), list(struct.unpack_from(f"<{count}Q", data, match.start()))
