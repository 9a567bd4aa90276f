"""USDT markers, from the notes that <sys/sdt.h> leaves."""

import re
import struct
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from ebpfprof.arch.x86_64.disassembly import PAGE_SIZE
from ebpfprof.arch.x86_64.sites.instructions import PC, WHOLE_REGISTERS, decode
from ebpfprof.arch.x86_64.sites.placement import file_offset
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.jobs.sites import MAX_ARGUMENTS, Argument, Marker, Site
from ebpfprof.worker.symbolize.sources import SymbolSources

MAX_MARKERS = 1024
"""That match. Each may cost a search of the symbols for each of its arguments."""

_NOTE = ("stapsdt", "NT_GNU_BUILD_ID")
"""NT_STAPSDT is 3, and pyelftools names that number alike for every owner."""
_ADDRESSES = struct.Struct("<3Q")
_NUMBER = r"[-+]?(?:0x[0-9a-f]{1,16}|[1-9]\d{0,19}|0)"
_MEMORY = re.compile(
    rf"(?P<before>{_NUMBER})?\+?(?P<symbol>[A-Za-z_.][\w.$]*)?(?P<after>{_NUMBER})?"
    r"\((?:%(?P<base>\w+))?(?:,%(?P<index>\w+)(?:,(?P<scale>[1248]))?)?\)"
)
_UNKNOWN = Argument(size=0)


def find_markers(elf: ElfFile, sources: SymbolSources, patterns: Sequence[str]) -> Iterator[Marker]:
    """Patterns are globs on `provider:name`."""
    anchor = elf.section_header(".stapsdt.base")
    notes = list(_matching_notes(elf, patterns))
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
        nop = decode(elf.read(address, 16), address)[0]
        if nop.is_nop and nop.probeable:
            places = operands.replace(", ", ",").split()[:MAX_ARGUMENTS]
            arguments = tuple(parse_argument(text, address, sources) for text in places)
            late = bool(counter) and _mapped_twice(elf, counter)
            site = Site(address, offset, nop.emulated, 0, arguments, counter, late=late)
            yield Marker(provider, name, site)


def _matching_notes(
    elf: ElfFile, patterns: Sequence[str]
) -> Iterator[tuple[str, str, str, tuple[int, ...]]]:
    for note in elf.notes:
        if (note.owner, note.type) == _NOTE and len(note.data) >= _ADDRESSES.size:
            texts = note.data[_ADDRESSES.size :].decode(errors="replace").split("\0")
            provider, name, operands = [*texts, "", ""][:3]
            if any(fnmatchcase(f"{provider}:{name}", pattern) for pattern in patterns):
                yield provider, name, operands, _ADDRESSES.unpack_from(note.data)


def _mapped_twice(elf: ElfFile, offset: int) -> bool:
    """The kernel counts in the first writable mapping of a semaphore's page. With lld that is the
    segment before it, until the loader makes that one read-only."""
    relro = elf.program_header("PT_GNU_RELRO")
    earlier = [s for s in elf.segments if relro and s.address == relro.address]
    return any(offset - offset % PAGE_SIZE < s.offset + s.size <= offset for s in earlier)


def parse_argument(text: str, address: int, sources: SymbolSources) -> Argument:
    """Such as `-4@%eax`, `8@$5`, `8@-16(%rbp)`, `4@(%rax,%rdx,4)` or `8@8+heap(%rip)`."""
    width, _, place = text.rpartition("@")
    if not re.fullmatch(r"-?[1248]|", width):
        return _UNKNOWN
    size, found = int(width or 8), _UNKNOWN
    if place[:1] == "%" and place[1:] in WHOLE_REGISTERS:
        found = Argument(WHOLE_REGISTERS[place[1:]], 0, size)
    elif re.fullmatch(rf"\${_NUMBER}", place):
        found = Argument("", int(place[1:], 0), size)
    elif parts := _MEMORY.fullmatch(place):
        base, index = (parts[which] or "" for which in ("base", "index"))
        offset = sum(int(parts[which] or "0", 0) for which in ("before", "after"))
        if parts["symbol"]:
            if (symbol := sources.find(parts["symbol"])) is None:
                return _UNKNOWN
            offset += symbol.address - (address if base == PC else 0)
        if all(not name or WHOLE_REGISTERS.get(name) == name for name in (base, index)):
            found = Argument(base, offset, size, True, index, int(parts["scale"] or 1))
    return found if -(2**31) <= found.offset < 2**31 else _UNKNOWN
