"""Rows for code that is known by its bytes: signal trampolines, PLTs and Boost's fibers."""

from collections.abc import Iterator

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.unwind.gaps import Gap
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import PLT_SECTIONS
from ebpfprof.worker.unwind.entries import code_segments
from ebpfprof.worker.unwind.table import ROOT, SIGNAL, Range, TableBuilder, plt_rule, pushed

MAX_SEARCH = 64 << 20
PIECE = 1 << 20
OVERLAP = 64
MAX_TRAMPOLINES = 16


def add_libc_trampolines(builder: TableBuilder, elf: ElfFile) -> None:
    """Goes before CFI: musl's debug info describes its trampoline as an ordinary function."""
    if "DT_NEEDED" in elf.dynamic:
        return
    rows = [row for piece in code_pieces(elf) for row in _trampolines(*piece)]
    builder.add_ranges(rows)


def code_pieces(elf: ElfFile) -> Iterator[tuple[int, bytes]]:
    """Addresses and bytes. They overlap by more than any stub is long."""
    pieces = [
        (address, min(PIECE + OVERLAP, segment.address + segment.size - address))
        for segment in code_segments(elf.segments)
        for address in range(
            segment.address, segment.address + min(segment.size, MAX_SEARCH), PIECE
        )
    ]
    for address, size in pieces[: MAX_SEARCH // PIECE]:
        yield address, elf.read(address, size)


def add_stubs(builder: TableBuilder, gaps: list[Gap]) -> bool:
    """Whether any were found."""
    rows: list[Range] = []
    for gap in gaps:
        rows += _trampolines(gap.start, gap.code)
        if start := x86_64.FCONTEXT_START.search(gap.code):
            rows.append((gap.start + start.start(), gap.start + start.end(), ROOT))
        if gap.section in PLT_SECTIONS:
            rows += _plt(gap, 0)
        elif not gap.section and (header := x86_64.PLT_HEADER.search(gap.code)):
            rows += _plt(gap, header.start())
    builder.add_ranges(rows)
    return bool(rows)


def _trampolines(address: int, code: bytes) -> Iterator[Range]:
    at = -1
    for _ in range(MAX_TRAMPOLINES):
        at = code.find(x86_64.SIGRETURN_TAIL, at + 1)
        if at < 0:
            return
        for move in x86_64.SIGRETURN_MOVES:
            if code.endswith(move, 0, at):
                # A handler returns to the first byte, and return addresses are looked up at pc-1.
                start = max(address + at - len(move) - 1, 0)
                yield start, address + at + len(x86_64.SIGRETURN_TAIL), SIGNAL


def _plt(gap: Gap, at: int) -> Iterator[Range]:
    """Follows one table of entries for as long as they have a known form."""
    start, code = gap.start, gap.code
    if header := x86_64.PLT_HEADER.match(code, at):
        yield start + at, start + header.start(1), pushed(1)
        yield start + header.start(1), start + header.end(), pushed(2)
        at = gap.past_padding(start + header.end()) - start
    elif header := x86_64.PLT_HEADER_WITH_INDEX.match(code, at):
        for words in range(3):
            yield start + header.start(words + 1), start + header.end(words + 1), pushed(words)
        at = gap.past_padding(start + header.end()) - start
    for threshold, pattern in x86_64.PLT_LAZY_ENTRIES.items():
        if (start + at) % x86_64.CODE_ALIGNMENT == 0 and (entries := pattern.match(code, at)):
            yield start + at, start + entries.end(), plt_rule(x86_64.WORD, threshold)
            at = entries.end()
    if entries := x86_64.PLT_JUMPS.match(code, at):
        yield start + at, start + entries.end(), pushed(0)
