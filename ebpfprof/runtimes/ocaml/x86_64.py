"""OCaml on x86-64: corrects its CFI where that is known to be wrong.

ocamlopt describes its code as if it ran in a straight line. In builds with frame pointers it also
leaves out the `pop` before each return and tail call, where many samples land.
"""

import re
from collections.abc import Iterator
from itertools import islice

import numpy as np

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.listing import Listing, displacements
from ebpfprof.arch.x86_64.unwind.frame import pushed
from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.runtimes.ocaml.worker import OCamlHooks
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.elf.records import dynamic_strings
from ebpfprof.worker.jobs.sites import FindSites, Sites
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.unwind.table import Range, TableBuilder

MAX_CODE = 256 << 20
MAX_MATCHES = 1 << 20

_SCRATCH = 11
_EPILOGUE = re.compile(
    rb"\x5d(?:(?=\xc3)|(?<![\x70-\x7f\xeb].)(?<!\x83..)(?=[\xe9\xeb]|\x41?\xff[\x25\xe0-\xe7]))",
    re.DOTALL,
)
"""`pop %rbp` before a return or a jump, unless that byte may be the operand of what precedes."""
_STACK_CHECK = re.compile(rb"(\x6a.|\x68..\0\0)(\xe8.{4}\x41\x5a)(\xeb.|\xe9.{4})", re.DOTALL)
"""`push $size`, then `call caml_call_realloc_stack; pop %r10`, then a jump back."""
_STACK_SWITCHES = (
    # Raising: `mov handler(%r14), %rsp; pop handler(%r14)`, then `ret` or `pop %r11; jmp *%r11`.
    re.compile(rb"\x49\x8b\x66.(\x41\x8f\x46.)(\xc3|\x41\x5b)(\x41\xff\xe3)?", re.DOTALL),
    # caml_perform and caml_resume with frame pointers, from `mov (%r10), %rsp` to the tail call.
    re.compile(
        rb"\x49\x8b\x22(\x4d\x8b\x62.\x4d\x89\x66.\x5d)"
        rb"(\xff\x23|\x49\xc7\x43.{5}\x49\x8b\x73.\xe9.{4})()",
        re.DOTALL,
    ),
)
"""In the groups, the address to go on at is one word up the stack, on top of it, and in r11."""

CALL_TO_C = pushed(0)._replace(derefs=1, cfa_addend=2 * x86_64.WORD)
"""In OCaml 5's runtime, while C code runs on the system stack. It gives away a stripped program."""
_IN_SCRATCH = Rule(RuleKind.CFA, x86_64.SP, ra_saved=Saved.IN_REGISTER + _SCRATCH)


class OCamlOnX86(OCamlHooks):
    def add_unwind_rows(self, builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
        if not _is_ocaml(builder, elf):
            return
        room = MAX_CODE
        for segment in elf.code_segments():
            code = elf.read(segment.address, min(segment.size, room))
            room -= len(code)
            _correct_epilogues(builder, segment.address, code)
            rows = [
                *_stack_checks(builder, segment.address, code),
                *_switches(segment.address, code),
            ]
            builder.add_ranges(rows, on_top=True)

    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        sites = super().find_sites(job, elf, sources)
        listing = Listing(elf, sources)
        if sizes := displacements(listing.function(listing.address("caml_heap_size"))):
            sites.symbols["heap_stats"] = min(sizes)
        return sites


HOOKS = OCamlOnX86()


def _is_ocaml(builder: TableBuilder, elf: ElfFile) -> bool:
    return CALL_TO_C in builder or b"caml_call_gc\0" in dynamic_strings(elf)


def _matches(pattern: re.Pattern[bytes], code: bytes) -> Iterator[re.Match[bytes]]:
    return islice(pattern.finditer(code), MAX_MATCHES)


def _correct_epilogues(builder: TableBuilder, address: int, code: bytes) -> None:
    exits = np.array([m.end() for m in _matches(_EPILOGUE, code)], np.int64) + address
    before, after = builder.index(pushed(1)), builder.index(pushed(0))
    exits = exits[(builder.indexes_at(exits - 1) == before) & (builder.indexes_at(exits) == before)]
    # One byte is enough, and does no harm if the match is in the middle of an instruction.
    rules = np.full(len(exits), after, np.uint16)
    builder.add(builder.layer(exits, exits + 1, rules), on_top=True)


def _stack_checks(builder: TableBuilder, address: int, code: bytes) -> Iterator[Range]:
    """The call that grows the stack lies after the function, but runs before its prologue."""
    for match in _matches(_STACK_CHECK, code):
        distance = int.from_bytes(match[3][1:], "little", signed=True)
        rule = builder.rule_at(address + match.end() + distance)
        if rule.kind == RuleKind.CFA and rule.cfa_register == x86_64.SP and not rule.derefs:
            inside = rule._replace(cfa_offset=rule.cfa_offset + x86_64.WORD)
            for group, group_rule in enumerate((rule, inside, rule), 1):
                yield address + match.start(group), address + match.end(group), group_rule


def _switches(address: int, code: bytes) -> Iterator[Range]:
    """The few instructions between a change of stack and the jump to the code that owns it."""
    for pattern in _STACK_SWITCHES:
        for match in _matches(pattern, code):
            for group, rule in ((1, pushed(1)), (2, pushed(0)), (3, _IN_SCRATCH)):
                if match[group]:
                    yield address + match.start(group), address + match.end(group), rule
