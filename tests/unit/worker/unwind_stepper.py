"""Single-steps a program and unwinds it with our tables, as the BPF unwinder would.

The truth is a shadow stack, kept by watching the calls that the program really makes.
"""

import ctypes
import os
import signal
import subprocess
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ebpfprof.common.unwind_rules import RuleKind, Saved
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import unwind_table

TRACEME, CONTINUE, SINGLESTEP, GETREGS, SETOPTIONS = 0, 7, 9, 12, 0x4200
TRACE_CLONE, EXIT_KILL, WAIT_ALL = 0x8, 0x100000, 0x40000000
BX, BP, SP, PC = 3, 6, 7, 16
# For each DWARF register, its place in `struct user_regs_struct` and in a ucontext's gregs.
IN_PTRACE = (10, 12, 11, 5, 13, 14, 4, 19, 9, 8, 7, 6, 3, 2, 1, 0, 16)
IN_UCONTEXT = (13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7, 16)

libc = ctypes.CDLL(None)
ptrace = libc.ptrace
ptrace.argtypes = [ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p]


class Visit(NamedTuple):
    """The first time that an instruction ran."""

    path: str
    address: int
    unwound: list[int] | None
    """Return addresses, innermost first. None if they did not lead to a root."""
    shadow: list[int]


@cache
def load(path):
    with open(path, "rb") as file:
        elf = ElfFile(file.fileno())
        return elf.segments, unwind_table(elf)


def rule_at(table, address):
    """Or the rules at an array of addresses."""
    row = table.pcs.searchsorted(np.uint32(address - table.origin), "right") - 1
    return table.rules[table.rule_indexes[row]]


class Process:
    def __init__(self, pid):
        self.pid = pid
        self.memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
        self.mappings = []
        self.rules = {}

    def word(self, address):
        return int.from_bytes(os.pread(self.memory, 8, address), "little")

    def locate(self, pc):
        if not any(start <= pc < end for start, end, _, _ in self.mappings):
            lines = [
                line.split() for line in Path(f"/proc/{self.pid}/maps").read_text().split("\n")
            ]
            self.mappings = [
                (*(int(bound, 16) for bound in line[0].split("-")), int(line[2], 16), line[5])
                for line in lines
                if len(line) > 5 and "x" in line[1] and line[5].startswith("/")
            ]
        for start, end, offset, path in self.mappings:
            if start <= pc < end:
                segment = next(s for s in load(path)[0] if s.executable)
                return path, pc - start + offset - segment.offset + segment.address
        return None, pc

    def rule(self, pc):
        if pc not in self.rules:
            path, address = self.locate(pc)
            rule = rule_at(load(path)[1], address)
            self.rules[pc] = dict(zip(rule.dtype.names, rule.item(), strict=True))
        return self.rules[pc]

    def unwind(self, registers):
        stack, pc = [], registers[PC]
        try:
            while len(stack) < 1000 and self.locate(pc)[0]:
                rule = self.rule(pc)
                if rule["kind"] == RuleKind.ROOT:
                    return stack
                if rule["kind"] == RuleKind.SIGNAL:
                    saved = [self.word(registers[SP] + 40 + 8 * place) for place in IN_UCONTEXT]
                    registers, pc = dict(enumerate(saved)), saved[PC]
                elif rule["kind"] in (RuleKind.CFA, RuleKind.PLT):
                    registers = self.caller(rule, registers)
                    pc = registers[PC] - 1
                else:
                    break
                stack.append(registers[PC])
        except (KeyError, OSError, OverflowError):
            pass
        return None

    def caller(self, rule, registers):
        cfa = registers[rule["cfa_register"]] + rule["cfa_offset"]
        for _ in range(rule["derefs"]):
            cfa = self.word(cfa)
        if rule["kind"] == RuleKind.PLT:
            cfa += 8 * (registers[PC] & 15 >= rule["cfa_addend"])
        else:
            cfa += rule["cfa_addend"]
        caller = {SP: cfa}
        for number, name in ((PC, "ra"), (BP, "fp"), (BX, "base")):
            saved, offset = rule[f"{name}_saved"], rule[f"{name}_offset"]
            if saved >= Saved.IN_REGISTER:
                caller[number] = registers[saved - Saved.IN_REGISTER] + offset
            elif saved >= Saved.AT_REGISTER:
                caller[number] = self.word(registers[saved - Saved.AT_REGISTER] + offset)
            elif saved == Saved.AT_CFA:
                caller[number] = self.word(cfa + offset)
            elif saved == Saved.SAME and number in registers:
                caller[number] = registers[number]
        return caller


class Thread:
    def __init__(self, started):
        self.started = started
        self.shadow = []
        self.pc = self.sp = 0
        self.signalled = False

    def moved(self, process, pc, sp):
        while self.shadow and self.shadow[-1][0] < sp:
            self.shadow.pop()
        if self.signalled:
            self.shadow += [(sp + 8, self.pc), (sp, process.word(sp))]
        elif sp == self.sp - 8 and 0 < (top := process.word(sp)) - self.pc < 16:
            self.shadow.append((sp, top))
        self.pc, self.sp, self.signalled = pc, sp, False


def step_through(*command, begin_at_stop=False):
    """A visit for each instruction. With `begin_at_stop`, from the program's own SIGSTOP on."""
    # On one core, each step is a direct switch instead of two wake-ups.
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {libc.sched_getcpu()})
    child = subprocess.Popen(
        command,
        preexec_fn=lambda: ptrace(TRACEME, 0, None, None),
        stdout=subprocess.DEVNULL,
        env={},
        process_group=0,
    )
    process, threads, visits = Process(child.pid), {child.pid: Thread(True)}, {}
    raw = (ctypes.c_uint64 * 27)()
    try:
        tid, status = os.waitpid(child.pid, 0)
        ptrace(SETOPTIONS, tid, None, TRACE_CLONE | EXIT_KILL)
        if begin_at_stop:
            ptrace(CONTINUE, tid, None, None)
            tid, status = os.waitpid(child.pid, 0)
        while os.WIFSTOPPED(status) or tid != child.pid:
            if os.WIFSTOPPED(status) and ptrace(GETREGS, tid, None, raw) == 0:
                thread = threads.setdefault(tid, Thread(False))
                pc, sp = raw[IN_PTRACE[PC]], raw[IN_PTRACE[SP]]
                thread.moved(process, pc, sp)
                # A new thread runs a few instructions that it shares with its parent.
                thread.started = thread.started or process.rule(pc)["kind"] == RuleKind.ROOT
                if pc not in visits and thread.started:
                    registers = {number: raw[place] for number, place in enumerate(IN_PTRACE)}
                    shadow = [address for _, address in reversed(thread.shadow)]
                    visits[pc] = Visit(*process.locate(pc), process.unwind(registers), shadow)
                thread.signalled = os.WSTOPSIG(status) == signal.SIGUSR1
                ptrace(SINGLESTEP, tid, None, signal.SIGUSR1 if thread.signalled else 0)
            tid, status = os.waitpid(-child.pid, WAIT_ALL)
        child.returncode = os.waitstatus_to_exitcode(status)
    finally:
        os.close(process.memory)
        child.kill()
        os.sched_setaffinity(0, cores)
    assert child.returncode == 0
    return [visit for visit in visits.values() if visit.path]
