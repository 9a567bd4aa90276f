"""One table of ELF symbols: by address for naming frames, and by name for placing probes."""

import re
import struct
from collections.abc import Iterator
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from ebpfprof.common.arrays import I64, U64, Bools, Rows
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.worker.elf.file import BadBinary, ElfFile, string_at
from ebpfprof.worker.elf.records import SHN_ABS, SYMBOL, records
from ebpfprof.worker.symbolize.demangle import MAX_MANGLED

_VERSION_HIDDEN = 0x8000
_MAX_ALIASES = 256
_BORDER = any_runtime(lambda each: each.frames.border_labels, "__(start|stop)_.*|_*etext")


class SymbolKind(IntEnum):
    LABEL = 0
    OBJECT = 1
    FUNCTION = 2
    THREAD_LOCAL = 6
    INDIRECT_FUNCTION = 10
    """The address is that of the resolver, which picks the implementation."""


_KNOWN_KINDS = np.isin(np.arange(16), list(SymbolKind))


class Definition(NamedTuple):
    address: int
    size: int = 0
    kind: SymbolKind = SymbolKind.FUNCTION


class SymbolTable:
    def __init__(self, elf: ElfFile, entries: bytes, strings: bytes, versions: bytes = b"") -> None:
        self._entries = records(entries, SYMBOL)
        self._strings = strings
        self._versions = np.frombuffer(versions, "<u2", len(versions) // 2)
        self._code_sections = [n for n, s in enumerate(elf.sections) if s.executable]
        self.nbytes = 2 * len(entries) + len(strings)

    @classmethod
    def static(cls, elf: ElfFile) -> Self | None:
        """`.symtab`."""
        return cls._from_section(elf, "SHT_SYMTAB", b"")

    @classmethod
    def dynamic(cls, elf: ElfFile) -> Self | None:
        """`.dynsym`, found the way the loader does if no section header tells."""
        versions = elf.section(".gnu.version")
        if table := cls._from_section(elf, "SHT_DYNSYM", versions.data if versions else b""):
            return table
        tags = elf.dynamic
        if elf.sections or not {"DT_SYMTAB", "DT_STRTAB", "DT_STRSZ"} <= tags.keys():
            return None
        count = _dynamic_count(elf)
        return cls(
            elf,
            elf.read(tags["DT_SYMTAB"], count * SYMBOL.itemsize),
            elf.dynamic_table("DT_STRTAB", "DT_STRSZ"),
            elf.read(tags["DT_VERSYM"], count * 2) if "DT_VERSYM" in tags else b"",
        )

    @classmethod
    def _from_section(cls, elf: ElfFile, kind: str, versions: bytes) -> Self | None:
        header = next((section for section in elf.sections if section.type == kind), None)
        if header is None or header.link >= len(elf.sections):
            return None
        return cls(elf, elf.contents(header), elf.contents(elf.sections[header.link]), versions)

    def name(self, index: int) -> str:
        """The mangled name of a symbol; empty if there is none."""
        return self._string(int(self._entries["name"][index])) if index < len(self._entries) else ""

    def indexes_of(self, name: str) -> I64:
        """The indexes of the symbols with a mangled name, defined here or not."""
        if not (offsets := list(self._offsets_of(name.encode()))):
            return np.zeros(0, np.int64)
        return np.flatnonzero(np.isin(self._entries["name"], offsets, kind="sort"))

    def find(self, name: str) -> Definition | None:
        """The definition of a mangled name: its default version, and a global before a local."""
        if not len(found := self.indexes_of(name)):
            return None
        found = found[self._defined[found] & _KNOWN_KINDS[self._entries["info"][found] & 15]]
        if not len(found):
            return None
        entry = self._entries[min(found[:_MAX_ALIASES].tolist(), key=self._rank)]
        return Definition(int(entry["address"]), int(entry["size"]), SymbolKind(entry["info"] & 15))

    def functions_with(self, text: bytes, anywhere: bool) -> Iterator[tuple[str, Definition]]:
        """Those whose mangled names start with `text`, or hold it anywhere."""
        if text not in self._strings:
            return
        entries = self._entries[self._code]
        if text:
            found = np.array([m.start() for m in re.finditer(re.escape(text), self._strings)])
            following = found.take(found.searchsorted(entries["name"]), mode="clip")
            distance = following - entries["name"]
            near = (distance >= 0) & (distance < (MAX_MANGLED if anywhere else 1))
            if anywhere:
                ends = np.flatnonzero(np.frombuffer(self._strings + b"\0", np.uint8) == 0)
                near &= following < ends.take(ends.searchsorted(entries["name"]), mode="clip")
            entries = entries[near]
        for name, info, _, _, address, size in entries.tolist():
            yield self._string(name), Definition(address, size, SymbolKind(info & 15))

    def names_at(self, addresses: U64) -> tuple[list[str], I64]:
        """The symbols whose sizes cover the addresses, and each address's place among them.

        The name is empty for an address that none covers.
        """
        indexes, starts, ends, widest = self._functions
        if not len(indexes):
            return [""], np.zeros(len(addresses), np.int64)
        nearest = np.searchsorted(starts, addresses, side="right") - 1
        # Past the end of a nested symbol we are in the one around it.
        chosen = np.where(addresses < ends[nearest], nearest, widest[nearest])
        covered = (nearest >= 0) & (addresses < ends[chosen])
        functions, which = np.unique(np.where(covered, chosen, -1), return_inverse=True)
        firsts = np.searchsorted(starts, starts[functions]).tolist()
        offsets = self._entries["name"][indexes[functions]].tolist()
        names = []
        for last, first, offset in zip(functions.tolist(), firsts, offsets, strict=True):
            if last <= first:
                names.append(self._string(offset) if last >= 0 else "")
            else:
                aliases = slice(max(first, last - _MAX_ALIASES), last + 1)
                names.append(self._best(indexes[aliases][ends[aliases] == ends[last]].tolist()))
        return names, which

    def variables_at(self, addresses: U64) -> tuple[list[str], I64]:
        """As `names_at`, for variables."""
        entries = self._variables
        nearest = entries["address"].searchsorted(addresses, "right") - 1
        ends = np.append(entries["address"] + entries["size"], np.uint64(0))
        found, which = np.unique(
            np.where(addresses < ends[nearest], nearest, -1), return_inverse=True
        )
        offsets = (int(entries["name"][index]) if index >= 0 else 0 for index in found.tolist())
        return [self._string(offset).partition("@")[0] for offset in offsets], which

    def labels_before(self, addresses: U64) -> U64:
        """Where the nearest symbol of code at or below each address is, or 0 if it has a size."""
        label, function = (
            np.insert(starts, 0, 0)[starts.searchsorted(addresses, "right")]
            for starts in (self._labels[1], self._functions[1])
        )
        return np.where(label > function, label, np.uint64(0))

    def label_name(self, address: int) -> str:
        """Empty if the label only marks the border of some stretch of code."""
        indexes, starts = self._labels
        first = int(starts.searchsorted(np.uint64(address)))
        aliases = slice(first, first + _MAX_ALIASES)
        labels = indexes[aliases][starts[aliases] == starts[first]].tolist()
        labels = [label for label in labels if not _BORDER.fullmatch(self.name(label))]
        return self._best(labels) if labels else ""

    def _string(self, start: int) -> str:
        return string_at(self._strings, start, MAX_MANGLED)

    def _best(self, aliases: list[int]) -> str:
        """The name that programmers know, of those that share a function."""
        return self.name(aliases[0] if len(aliases) == 1 else min(aliases, key=self._rank))

    def _rank(self, index: int) -> tuple[bool, bool, bool, int, int, str]:
        # Locals come last, so that the choice is the same whether or not a file is stripped.
        name, _, version = self.name(index).partition("@")
        superseded = version[:1] not in ("", "@") or (
            index < len(self._versions) and bool(self._versions[index] & _VERSION_HIDDEN)
        )
        local = bool(self._entries["info"][index] >> 4 == 0)
        return not name, local, superseded, len(name) - len(name.lstrip("_")), len(name), name

    def _offsets_of(self, name: bytes) -> Iterator[int]:
        # A linker lets a name be the tail of another, so any place in the strings may start one.
        at = -1
        while name and (at := self._strings.find(name, at + 1)) >= 0:
            if self._strings[at + len(name) : at + len(name) + 1] in (b"\0", b"@"):
                yield at

    @cached_property
    def _defined(self) -> Bools:
        defined: Bools = (self._entries["section"] != 0) & (self._entries["section"] != SHN_ABS)
        return defined

    @cached_property
    def _code(self) -> Bools:
        kinds = self._entries["info"] & 15
        functions = (kinds == SymbolKind.FUNCTION) | (kinds == SymbolKind.INDIRECT_FUNCTION)
        in_code = np.isin(self._entries["section"], self._code_sections)
        code: Bools = self._defined & (functions | (in_code & (kinds == SymbolKind.LABEL)))
        return code

    @cached_property
    def _functions(self) -> tuple[I64, U64, U64, I64]:
        """By start, the longest first: index, start, end, and who reaches furthest so far."""
        indexes = np.flatnonzero(self._code & (self._entries["size"] > 0))
        starts, sizes = self._entries["address"][indexes], self._entries["size"][indexes]
        order = np.lexsort((~sizes, starts))
        ends = (starts + sizes)[order]
        furthest = ends == np.maximum.accumulate(ends)
        widest = np.maximum.accumulate(np.where(furthest, np.arange(len(ends)), 0))
        return indexes[order], starts[order], ends, widest

    @cached_property
    def _variables(self) -> Rows:
        entries = self._entries[self._defined & (self._entries["info"] & 15 == SymbolKind.OBJECT)]
        entries = entries[entries["size"] > 0]
        ordered: Rows = entries[entries["address"].argsort(kind="stable")]
        return ordered

    @cached_property
    def _labels(self) -> tuple[I64, U64]:
        indexes = np.flatnonzero(self._code & (self._entries["size"] == 0))
        indexes = indexes[np.argsort(self._entries["address"][indexes])]
        return indexes, self._entries["address"][indexes]


def _dynamic_count(elf: ElfFile) -> int:
    """Only the hash tables say how many dynamic symbols there are."""
    try:
        if "DT_HASH" in elf.dynamic:
            return int(struct.unpack("<II", elf.read(elf.dynamic["DT_HASH"], 8))[1])
        if "DT_GNU_HASH" not in elf.dynamic:
            return 0
        table = elf.dynamic["DT_GNU_HASH"]
        bucket_count, first, bloom_words, _ = struct.unpack("<4I", elf.read(table, 16))
        buckets = table + 16 + 8 * bloom_words
        last = int(np.frombuffer(elf.read(buckets, 4 * bucket_count), "<u4").max(initial=0))
        if last < first:
            return int(first)
        chain = elf.read(buckets + 4 * (bucket_count + last - first), 1 << 16)
        return last + 1 + int(np.argmax(np.frombuffer(chain, "<u4", len(chain) // 4) & 1))
    except (struct.error, ValueError) as error:
        raise BadBinary("its symbol hash table is corrupt") from error
