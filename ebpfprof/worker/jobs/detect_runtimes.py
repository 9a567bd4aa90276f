"""Finds out which language runtimes a binary holds, by the signature that each declares."""

import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

import msgspec

from ebpfprof.common.files import Segment
from ebpfprof.common.runtimes import Signature
from ebpfprof.worker.job import Job

if TYPE_CHECKING:
    from ebpfprof.worker.elf.file import ElfFile

HEAD_BYTES = 1024
_MAX_STRING_TABLE = 8 << 20
_MAX_SEARCHED_SECTION = 64 << 20


class Found(msgspec.Struct, frozen=True, array_like=True):
    """A symbol or a section."""

    address: int
    size: int
    head: bytes
    """Its first bytes, as far as the file has them."""


class Evidence(msgspec.Struct, frozen=True):
    found: dict[str, Found]
    texts: list[str | None]
    """The group of each expression's first match."""
    segments: list[Segment]


class DetectRuntimes(Job[dict[str, Evidence]]):
    """Evidence for each runtime of which the binary has a mark. Files: the binary."""

    urgent = cacheable = True
    seconds = 20.0

    signature: dict[str, Signature]

    def run(self, files: Sequence[int]) -> dict[str, Evidence]:
        from ebpfprof.worker.elf.file import ElfFile

        elf = ElfFile(files[0])
        strings = _symbol_names(elf)
        return {
            name: evidence
            for name, signature in self.signature.items()
            if any(_may_have(elf, strings, mark) for mark in signature.marks)
            and (evidence := _gather(elf, signature))
        }


def _symbol_names(elf: "ElfFile") -> list[bytes]:
    """Searching these rules most binaries out, without a look at their symbols."""
    dynamic, static = map(elf.section_header, (".dynstr", ".strtab"))
    if static and static.size > _MAX_STRING_TABLE:
        static = None
    return [elf.contents(header) for header in (dynamic, static) if header]


def _may_have(elf: "ElfFile", strings: list[bytes], mark: str) -> bool:
    if mark.startswith("."):
        return elf.section_header(mark) is not None
    return any(mark.encode() + b"\0" in table for table in strings)


def _gather(elf: "ElfFile", signature: Signature) -> Evidence | None:
    from ebpfprof.worker.symbolize.sources import SymbolSources

    sources, found = SymbolSources.of(elf), {}
    for name in (*signature.marks, *signature.symbols):
        place = elf.section_header(name) if name.startswith(".") else sources.find(name)
        if place:
            head = elf.read(place.address, min(place.size or HEAD_BYTES, HEAD_BYTES))
            found[name] = Found(place.address, place.size, head)
    if not found.keys() & signature.marks:
        return None
    searched = signature.text_sections if signature.texts else ()
    headers = filter(None, map(elf.section_header, searched))
    constants = b"".join(elf.contents(h) for h in headers if h.size < _MAX_SEARCHED_SECTION)
    matches = (re.search(expression, constants) for expression in signature.texts)
    texts = [match and match[1][:HEAD_BYTES].decode(errors="replace") for match in matches]
    return Evidence(found, texts, elf.segments)
