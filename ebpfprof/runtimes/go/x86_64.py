"""Go on x86-64. Unwind rows come from the table of stack depths that its own tracebacks use."""

import re
from collections.abc import Iterator

import numpy as np
from iced_x86 import Decoder, Mnemonic, OpKind, Register

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.disassembly import FP, WORD
from ebpfprof.arch.x86_64.operands import operands
from ebpfprof.arch.x86_64.unwind.frame import pushed
from ebpfprof.common.arrays import I64, U8
from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.runtimes.go import TOTAL_ALLOCATED
from ebpfprof.runtimes.go.worker import CodeReferences, GoHooks, References
from ebpfprof.runtimes.go.worker.functions import STACK_DEPTHS, GoFunctions
from ebpfprof.runtimes.go.worker.module import is_go
from ebpfprof.worker.elf.encoding import integers
from ebpfprof.worker.elf.file import ElfFile, unless_corrupt
from ebpfprof.worker.jobs.sites import FindSites, Sites
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.unwind.table import ROOT, SIGNAL, UNSUPPORTED, Range, TableBuilder

MAX_ROWS = 1 << 23
MAX_DEPTH_CHANGES = 1 << 14
"""In one function; each takes a round of numpy. The largest in Go's own compiler has 7,900."""
MAX_SPECIAL_FUNCTIONS = 256
MAX_SPECIAL_BYTES = 4096

_ARGUMENT_REGISTERS = ("rax", "rbx", "rcx", "rdi", "rsi", "r8", "r9", "r10", "r11")
_CODE_CHUNK = 1 << 20
_STORE, _LOAD, _LEA, _CALL = 0x89, 0x8B, 0x8D, 0xE8
_FARTHEST_ARGUMENT = 64
_TOP_FRAME, _WRITES_SP = 1, 2  # FuncFlag in internal/abi/symtab.go
_FRAMELESS = pushed(0)._replace(base_saved=Saved.UNKNOWN)
_FRAMED = _FRAMELESS._replace(fp_saved=Saved.AT_CFA, fp_offset=-2 * WORD)
_BY_FRAME_POINTER = _FRAMED._replace(cfa_register=FP, cfa_offset=2 * WORD)
_SAVES_DEPTH = re.compile(rb"\x48\x29\xd7\x48\x89(?:\x3c\x24|\x7c\x24(.))", re.DOTALL)
"""`sub %rdx, %rdi; mov %rdi, offset(%rsp)`, in asmcgocall."""
_NEVER_SWITCH_BACK = {
    # The goroutine that these have left may be running on another thread, or have a new stack.
    "runtime.mcall": ROOT,
    "runtime.morestack": ROOT,
    "runtime.clone": ROOT,
    "gogo": UNSUPPORTED,
}


class GoOnX86(GoHooks):
    def add_unwind_rows(self, builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
        if functions := unless_corrupt(GoFunctions.of, elf):
            _add_depths(builder, functions)
            builder.add_ranges(list(_special_rows(builder, elf, functions)), on_top=True)
            builder.add_ranges(list(_signal_returns(elf, functions)), on_top=True)

    def argument_registers(self, elf: ElfFile) -> tuple[str, ...] | None:
        return _ARGUMENT_REGISTERS if is_go(elf) else None

    def find_sites(self, job: FindSites, elf: ElfFile, sources: SymbolSources) -> Sites:
        """Also finds the count of allocated bytes, which has no name in a stripped program."""
        sites = job.search(elf, sources)
        if found := sources.find("runtime.(*mcache).allocLarge"):
            counters = operands(elf, found.address, found.size).counters
            if len(counters) == 1:
                sites.symbols[TOTAL_ALLOCATED] = counters[0]
        return sites

    def references(self, elf: ElfFile, functions: GoFunctions) -> CodeReferences:
        """Goes by patterns of bytes: decoding a large program would take many seconds."""
        chunks = range(int(functions.starts[0]), int(functions.ends[-1]), _CODE_CHUNK)
        found = [_references(elf.read(at, _CODE_CHUNK + 6), at, functions) for at in chunks]
        places, targets, to_rax, returns, callees = map(np.concatenate, zip(*found, strict=True))
        loads, values = np.append(0, places[to_rax]), np.append(0, targets[to_rax])
        last = loads.searchsorted(returns) - 1
        fresh = loads[last] >= np.maximum(np.append(0, returns[:-1]), returns - _FARTHEST_ARGUMENT)
        calls = References(returns, callees)
        return CodeReferences(References(places, targets), calls, values[last] * fresh)


HOOKS = GoOnX86()


def _references(data: bytes, address: int, functions: GoFunctions) -> tuple[np.ndarray, ...]:
    """The 64-bit moves and `lea`s that count from rip, and which are `lea` to rax; the calls."""
    code = np.frombuffer(data + bytes(16), np.uint8)
    firsts = code[:_CODE_CHUNK]
    at = np.flatnonzero(firsts & 0xFB == 0x48)
    at = at[(code[at + 2] & 0xC7 == 5) & np.isin(code[at + 1], (_STORE, _LOAD, _LEA))]
    targets = address + at + 7 + integers(code, at + 3, "<i4")
    to_rax = (code[at] == 0x48) & (code[at + 1] == _LEA) & (code[at + 2] == 5)
    calls = np.flatnonzero(firsts == _CALL)
    callees = address + calls + 5 + integers(code, calls + 1, "<i4")
    real = functions.starts[functions.at(callees)] == callees
    return address + at, targets, to_rax, address + calls[real] + 5, callees[real]


def _add_depths(builder: TableBuilder, functions: GoFunctions) -> None:
    if not (steps := list(_steps(functions))):
        return
    starts, ends, depths, framed = (np.concatenate(column) for column in zip(*steps, strict=True))
    kinds, which = np.unique(depths * 2 + framed, return_inverse=True)
    rules = np.array([builder.index(_rule(*divmod(k, 2))) for k in kinds.tolist()], np.uint16)
    order = np.argsort(starts, kind="stable")
    builder.add(builder.layer(starts[order], ends[order], rules[which[order]]))


def _rule(depth: int, framed: int) -> Rule:
    if depth < 0:
        return UNSUPPORTED
    return (_FRAMED if framed else _FRAMELESS)._replace(cfa_offset=depth + WORD)


def _steps(functions: GoFunctions) -> Iterator[tuple[I64, I64, I64, I64]]:
    """Decodes all the functions' tables side by side. A row lasts until a later one begins."""
    data, tables = np.frombuffer(functions.data, np.uint8), functions.column(STACK_DEPTHS)
    pcs, ends = functions.starts[tables != 0], functions.ends[tables != 0]
    at = tables[tables != 0] + functions.pc_tables
    depths, room = np.full(len(at), -1), MAX_ROWS
    for step in range(MAX_DEPTH_CHANGES):
        changes, at = _varints(data, at)
        sizes, at = _varints(data, at)
        depths = depths + (-(changes & 1) ^ changes >> 1)
        live = (changes != 0) & (pcs < ends)
        pcs, ends, at, depths, sizes = (c[live] for c in (pcs, ends, at, depths, sizes))
        if not len(at):
            return
        if (room := room - len(at)) < 0:
            break
        framed = (depths > 0).astype(np.int64)
        if step == 1:
            # Before Go 1.21, the instruction after the one that makes the frame saves rbp.
            yield pcs, ends, depths, np.zeros_like(framed)
            yield (pcs + 1)[sizes > 1], ends[sizes > 1], depths[sizes > 1], framed[sizes > 1]
        else:
            yield pcs, ends, depths, framed
        pcs = pcs + sizes
    # Or the last depth that was read would stand for the rest of these functions.
    yield pcs, ends, np.full(len(pcs), -1), np.zeros(len(pcs), np.int64)


def _varints(data: U8, at: I64) -> tuple[I64, I64]:
    numbers, going = np.zeros(len(at), np.int64), np.ones(len(at), np.bool_)
    for shift in range(0, 35, 7):
        octets = data.take(at, mode="clip").astype(np.int64) * going
        numbers |= (octets & 0x7F) << shift
        at, going = at + going, octets > 0x7F
        if not going.any():
            break
    return numbers, at


def _special_rows(builder: TableBuilder, elf: ElfFile, functions: GoFunctions) -> Iterator[Range]:
    flags = functions.flags
    for function in np.flatnonzero(flags & (_TOP_FRAME | _WRITES_SP))[:MAX_SPECIAL_FUNCTIONS]:
        name = functions.name(function)
        start, end = int(functions.starts[function]), int(functions.ends[function])
        if flags[function] & _TOP_FRAME:
            # Go's tracebacks stop at the signal handler. The kernel's signal frame leads on.
            if name != "runtime.sigtramp":
                yield start, end, ROOT
            continue
        code = elf.read(start, min(end - start, MAX_SPECIAL_BYTES))
        switches = _stack_switches(code, start)
        if switches and name in _NEVER_SWITCH_BACK:
            yield switches[0][1], end, _NEVER_SWITCH_BACK[name]
        elif switches:
            # On the other stack, only rbp still leads back.
            own = builder.rule_at(switches[0][0])
            rules = {
                pc: _BY_FRAME_POINTER
                for pc in range(switches[0][1], switches[-1][1])
                if own.fp_saved != Saved.AT_CFA or builder.rule_at(pc).cfa_offset > WORD
            }
            if name == "runtime.asmcgocall":
                rules |= _calls_to_c(code, start, own)
            yield from ((pc, pc + 1, rule) for pc, rule in rules.items())


def _calls_to_c(code: bytes, address: int, own: Rule) -> dict[int, Rule]:
    """A callback may move the goroutine's stack, and leave the rbp that C has saved dangling."""
    if not (match := _SAVES_DEPTH.search(code)):
        return {}
    slot = match[1][0] if match[1] else 0
    rule = own._replace(kind=RuleKind.MOVABLE_STACK, cfa_offset=slot, cfa_addend=own.cfa_offset)
    later = Decoder(64, code[match.end() :], ip=address + match.end())
    return {call.next_ip - 1: rule for call in later if call.mnemonic == Mnemonic.CALL}


def _stack_switches(code: bytes, address: int) -> list[tuple[int, int]]:
    """The start and end of each instruction that sets the stack pointer to something unknown."""
    return [
        (instruction.ip, instruction.next_ip)
        for instruction in Decoder(64, code, ip=address)
        if instruction.mnemonic in (Mnemonic.MOV, Mnemonic.AND)
        and instruction.op0_kind == OpKind.REGISTER
        and instruction.op0_register == Register.RSP
    ]


def _signal_returns(elf: ElfFile, functions: GoFunctions) -> Iterator[Range]:
    code = x86_64.SIGRETURN_MOVES[0] + x86_64.SIGRETURN_TAIL
    for name in ("runtime.sigreturn", "runtime.sigreturn__sigaction"):
        if (function := functions.find(name)) is not None:
            start = int(functions.starts[function])
            if elf.read(start, len(code)) == code:
                yield start - 1, start + len(code), SIGNAL
