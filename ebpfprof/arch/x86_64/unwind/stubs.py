"""Rows for code that is known by its bytes: signal trampolines, PLTs and coroutines' roots."""

import re
from collections.abc import Iterator
from itertools import islice

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64 import plt
from ebpfprof.arch.x86_64.unwind.gaps import Gap
from ebpfprof.common.unwind_rules import Rule, RuleKind
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import PLT_SECTIONS
from ebpfprof.worker.unwind.table import BEFORE_ROOT, ROOT, SIGNAL, Range, TableBuilder

MAX_CHUNKS = 128
MAX_TRAMPOLINES = 16

_ENDBR64 = b"\xf3\x0f\x1e\xfa"
_DW_OP_LIT0, _DW_OP_BREG0 = 0x30, 0x70
PLT_EXPRESSION = re.compile(
    rb"\x77([\x00-\x3f])\x80\x00\x3f\x1a([\x30-\x3f])\x2a\x33\x24\x22", re.DOTALL
)
"""`rsp + A + (((rip & 15) >= B) << 3)`, with A as a SLEB128 and B as a DW_OP_lit."""

INDEXED_EXPRESSION = re.compile(
    rb"\x77([\x00-\x3f])([\x70-\x7f])\x00\x38\x1e\x22\x06\x23([\x00-\x7f])", re.DOTALL
)
"""`*(rsp + A + 8 * B) + C`, in OpenSSL's Montgomery multiplication. B is a DW_OP_breg."""

START_CONTEXT = re.compile(
    rb"\x48\x89\xdc(?:\x48\x8b\x3c\x24|\x5f)\x48\x85\xff\x74.\xe8.{4,20}?\xe8.{4}\xf4", re.DOTALL
)
"""glibc's `__start_context`, which takes the next context from rbx, and sets it or exits."""
FCONTEXT_START = re.compile(rb"\x55\xff\xe3(?=(?:\xf3\x0f\x1e\xfa)?\x48\x31\xff\xe8)")
"""Boost.Context's `push %rbp; jmp *%rbx`, followed by the `_exit(0)` that rbp points at."""


def cfa_idiom(expression: bytes) -> Rule | None:
    if match := PLT_EXPRESSION.fullmatch(expression):
        return plt.plt_rule(match[1][0], match[2][0] - _DW_OP_LIT0)
    if match := INDEXED_EXPRESSION.fullmatch(expression):
        offset, register, addend = b"".join(match.groups())
        return Rule(RuleKind.INDEXED, register - _DW_OP_BREG0, offset, 1, addend)
    return None


def correct_libc(builder: TableBuilder, elf: ElfFile) -> None:
    """musl's CFI describes its signal trampoline as an ordinary function. glibc's gives a caller
    to makecontext's first frame, whose stack may be an array in another function's frame."""
    standalone, rows = "DT_NEEDED" not in elf.dynamic, list[Range]()
    soname = elf.dynamic.get("DT_STRTAB", 0) + elf.dynamic.get("DT_SONAME", 0)
    if not standalone and elf.read(soname, 7) != b"libc.so":
        return
    for address, code in islice(elf.code_chunks(), MAX_CHUNKS):
        rows += _trampolines(address, code) if standalone else ()
        if match := START_CONTEXT.search(code):
            start = address + len(code[: match.start()].removesuffix(_ENDBR64))
            rows += [(start - 1, start, BEFORE_ROOT), (start, address + match.end(), ROOT)]
    builder.add_ranges(rows, on_top=True)


def add_stubs(builder: TableBuilder, gaps: list[Gap]) -> bool:
    """Whether any were found."""
    rows: list[Range] = []
    for gap in gaps:
        rows += _trampolines(gap.start, gap.code)
        if start := FCONTEXT_START.search(gap.code):
            rows.append((gap.start + start.start(), gap.start + start.end(), ROOT))
        if gap.section in PLT_SECTIONS:
            rows += plt.rows(gap, 0)
        elif not gap.section and (header := plt.HEADER.search(gap.code)):
            rows += plt.rows(gap, header.start())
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
