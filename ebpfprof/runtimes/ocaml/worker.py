"""Corrects the CFI of OCaml programs where it is known to be wrong.

ocamlopt describes its code as if it ran in a straight line. In builds with frame pointers it also
leaves out the `pop` before each return and tail call, where many samples land.
"""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.common.unwind_rules import RuleKind, Saved
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import dynamic_strings
from ebpfprof.worker.unwind.entries import code_segments
from ebpfprof.worker.unwind.table import Range, Rule, TableBuilder, pushed

MAX_CODE = 256 << 20
MAX_MATCHES = 1 << 20

CALL_TO_C = pushed(0)._replace(derefs=1, cfa_addend=2 * x86_64.WORD)
"""In OCaml 5's runtime, while C code runs on the system stack. It gives away a stripped program."""
_IN_SCRATCH = Rule(RuleKind.CFA, x86_64.SP, ra_saved=Saved.IN_REGISTER + x86_64.OCAML_SCRATCH)


def correct_ocaml(builder: TableBuilder, elf: ElfFile) -> None:
    if not _is_ocaml(builder, elf):
        return
    room = MAX_CODE
    for segment in code_segments(elf.segments):
        code = elf.read(segment.address, min(segment.size, room))
        room -= len(code)
        _correct_epilogues(builder, segment.address, code)
        rows = [*_stack_checks(builder, segment.address, code), *_switches(segment.address, code)]
        builder.add_ranges(rows, on_top=True)


def _is_ocaml(builder: TableBuilder, elf: ElfFile) -> bool:
    return CALL_TO_C in builder or b"caml_call_gc\0" in dynamic_strings(elf)


def _matches(pattern: re.Pattern[bytes], code: bytes) -> Iterator[re.Match[bytes]]:
    return islice(pattern.finditer(code), MAX_MATCHES)


def _correct_epilogues(builder: TableBuilder, address: int, code: bytes) -> None:
    exits = np.array([m.end() for m in _matches(x86_64.OCAML_EPILOGUE, code)], np.int64) + address
    before, after = builder.index(pushed(1)), builder.index(pushed(0))
    exits = exits[(builder.indexes_at(exits - 1) == before) & (builder.indexes_at(exits) == before)]
    # One byte is enough, and does no harm if the match is in the middle of an instruction.
    rules = np.full(len(exits), after, np.uint16)
    builder.add(builder.layer(exits, exits + 1, rules), on_top=True)


def _stack_checks(builder: TableBuilder, address: int, code: bytes) -> Iterator[Range]:
    """The call that grows the stack lies after the function, but runs before its prologue."""
    for match in _matches(x86_64.OCAML_STACK_CHECK, code):
        distance = int.from_bytes(match[3][1:], "little", signed=True)
        rule = builder.rule_at(address + match.end() + distance)
        if rule.kind == RuleKind.CFA and rule.cfa_register == x86_64.SP and not rule.derefs:
            inside = rule._replace(cfa_offset=rule.cfa_offset + x86_64.WORD)
            for group, group_rule in enumerate((rule, inside, rule), 1):
                yield address + match.start(group), address + match.end(group), group_rule


def _switches(address: int, code: bytes) -> Iterator[Range]:
    """The few instructions between a change of stack and the jump to the code that owns it."""
    for pattern in x86_64.OCAML_STACK_SWITCHES:
        for match in _matches(pattern, code):
            for group, rule in ((1, pushed(1)), (2, pushed(0)), (3, _IN_SCRATCH)):
                if match[group]:
                    yield address + match.start(group), address + match.end(group), rule
