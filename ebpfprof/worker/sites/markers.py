"""USDT markers, from the notes that <sys/sdt.h> leaves."""

import re
import struct
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.arch.machine_code import machine_code
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.jobs.sites import MAX_ARGUMENTS, Argument, Marker, Site
from ebpfprof.worker.sites.placement import file_offset
from ebpfprof.worker.symbolize.sources import SymbolSources

MAX_MARKERS = 1024
"""The most that may match: each argument of each may cost a search of the symbols."""

_NOTE = ("stapsdt", "NT_GNU_BUILD_ID")
"""NT_STAPSDT is 3, and pyelftools names that number alike for every owner."""
_ADDRESSES = struct.Struct("<3Q")


def find_markers(elf: ElfFile, sources: SymbolSources, patterns: Sequence[str]) -> Iterator[Marker]:
    """Patterns are globs on `provider:name`."""
    anchor = elf.section_header(".stapsdt.base")
    notes = []
    for owner, kind, data in elf.notes:
        if (owner, kind) == _NOTE and len(data) >= _ADDRESSES.size:
            texts = data[_ADDRESSES.size :].decode(errors="replace").split("\0")
            provider, name, operands = [*texts, "", ""][:3]
            if any(fnmatchcase(f"{provider}:{name}", pattern) for pattern in patterns):
                notes.append((provider, name, operands, _ADDRESSES.unpack_from(data)))
    if len(notes) > MAX_MARKERS:
        raise BadBinary(f"it has more than {MAX_MARKERS} markers of the wanted names")
    for provider, name, operands, (address, noted_anchor, semaphore) in notes:
        # Prelinking moves the code, but not the addresses in the notes.
        moved = anchor.address - noted_anchor if anchor and noted_anchor else 0
        address += moved
        offset = file_offset(elf, address)
        counter = file_offset(elf, semaphore + moved, executable=False) if semaphore else 0
        if offset is None or counter is None:
            continue
        nop = machine_code().decode(elf.read(address, 16), address)[0]
        if nop.is_nop and nop.probeable:
            places = operands.replace(", ", ",").split()[:MAX_ARGUMENTS]
            arguments = tuple(parse_argument(text, address, sources) for text in places)
            late = bool(counter) and _mapped_twice(elf, counter)
            site = Site(address, offset, nop.emulated, 0, arguments, counter, late=late)
            yield Marker(provider, name, site)


def _mapped_twice(elf: ElfFile, offset: int) -> bool:
    """The kernel counts in the first writable mapping of a semaphore's page. With lld that is the
    segment before it, until the loader makes that one read-only."""
    relro = elf.program_header("PT_GNU_RELRO")
    earlier = [s for s in elf.segments if relro and s.address == relro.address]
    return any(offset - offset % PAGE_SIZE < s.offset + s.size <= offset for s in earlier)


def parse_argument(text: str, address: int, sources: SymbolSources) -> Argument:
    """The size in bytes, negative if the value is signed, then `@` and an assembler's operand."""
    width, _, operand = text.rpartition("@")
    found = machine_code().marker_operand(operand, address, sources)
    if found and re.fullmatch(r"-?[1248]|", width) and -(2**31) <= found.offset < 2**31:
        return replace(found, size=int(width or 8))
    return Argument(size=0)
