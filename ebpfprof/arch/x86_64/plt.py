"""The forms of PLT that linkers write: where each stub leads, and its unwind rows."""

import re
from collections.abc import Iterator

from ebpfprof.arch.x86_64.disassembly import CODE_ALIGNMENT, NOP, WORD
from ebpfprof.arch.x86_64.unwind.frame import pushed
from ebpfprof.arch.x86_64.unwind.gaps import Gap
from ebpfprof.common.unwind_rules import Rule, RuleKind
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind.table import Range

_ENDBR = rb"(?:\xf3\x0f\x1e\xfa)"
HEADER = re.compile(rb"\xff\x35.{4}(\xf2?\xff\x25.{4})", re.DOTALL)
"""Entered with one word pushed. The group is the jump that follows a second push."""
_HEADER_WITH_INDEX = re.compile(
    rb"(" + _ENDBR + rb"?\x41\x53)(\xff\x35.{4})(\xff\x25.{4})", re.DOTALL
)
"""mold's, which pushes both words itself. Each group starts with one more word pushed."""
_LAZY_ENTRIES = {
    11: re.compile(rb"(?:\xff\x25.{4}\x68.{4}\xe9.{4})++", re.DOTALL),
    9: re.compile(rb"(?:" + _ENDBR + rb"\x68.{4}(?:\xf2\xe9.{4}|\xe9.{4}\x66)\x90)++", re.DOTALL),
}
"""Runs of 16-byte entries, by the offset in each from which one word is pushed."""
_JUMP = re.compile(_ENDBR + rb"?(?:\x41\xbb.{4})?\xf2?\xff\x25(.{4})", re.DOTALL)
"""[endbr64] [mov $index, %r11d, from mold] [bnd] jmp *slot(%rip)"""
_JUMPS = re.compile(
    rb"(?:" + _JUMP.pattern.replace(b"(.{4})", b".{4}") + NOP + rb"*+)++", re.DOTALL
)
_SHORT_STUB = re.compile(rb"\xff\x25(.{4})\x66\x90", re.DOTALL)


def slot_of_stub(elf: ElfFile, address: int, section: int) -> int | None:
    for size, pattern in ((8, _SHORT_STUB), (16, _JUMP)):
        start = address - (address - section) % size
        if jump := pattern.match(elf.read(start, size)):
            return (start + jump.end(1) + int.from_bytes(jump[1], "little", signed=True)) % 2**64
    return None


def plt_rule(cfa_offset: int, threshold: int) -> Rule:
    return pushed(0)._replace(kind=RuleKind.PLT, cfa_offset=cfa_offset, cfa_addend=threshold)


def rows(gap: Gap, at: int) -> Iterator[Range]:
    """Follows one table of entries for as long as they have a known form."""
    start, code = gap.start, gap.code
    if header := HEADER.match(code, at):
        yield start + at, start + header.start(1), pushed(1)
        yield start + header.start(1), start + header.end(), pushed(2)
        at = gap.past_padding(start + header.end()) - start
    elif header := _HEADER_WITH_INDEX.match(code, at):
        for words in range(3):
            yield start + header.start(words + 1), start + header.end(words + 1), pushed(words)
        at = gap.past_padding(start + header.end()) - start
    for threshold, pattern in _LAZY_ENTRIES.items():
        if (start + at) % CODE_ALIGNMENT == 0 and (entries := pattern.match(code, at)):
            yield start + at, start + entries.end(), plt_rule(WORD, threshold)
            at = entries.end()
    if entries := _JUMPS.match(code, at):
        yield start + at, start + entries.end(), pushed(0)
