"""What is known about a stack frame at one instruction, and how an instruction changes that."""

from enum import StrEnum
from typing import NamedTuple

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.disassembly import BASE, FP, SP, WORD, Action, Step
from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.worker.unwind.table import ROOT

MAX_SLOTS = 8


class Contradiction(Exception):
    """The code does not behave as a function with this frame would, or cannot be followed."""


class StackLost(Contradiction):
    """No register leads to the CFA any more."""


class RegisterLost(Contradiction):
    """A value of the caller's was overwritten without having been saved."""


class Original(StrEnum):
    """A value of the caller's that the unwinder needs."""

    RA = "ra"
    FP = "fp"
    BASE = "base"


Registers = dict[int, int | Original]
"""What registers are known to hold. A number is an address, as an offset from the CFA."""
Slots = dict[int, Original]
"""What the stack is known to hold, by offset from the CFA."""


class Frame(NamedTuple):
    """Never changed once made. It always has enough to unwind: see `frame`."""

    registers: Registers
    slots: Slots
    mask: int
    """The keys of `registers`, as bits."""
    rule: Rule

    @property
    def sp(self) -> int | None:
        return _address(self.registers, SP, 0)

    def meet(self, other: "Frame") -> "Frame":
        """What holds on both ways to an instruction: itself, if `other` takes nothing away."""
        if self is OUTERMOST or other is OUTERMOST:
            if self is not other:
                raise Contradiction
            return self
        registers = dict(self.registers.items() & other.registers.items())
        slots = dict(self.slots.items() & other.slots.items())
        if len(registers) == len(self.registers) and len(slots) == len(self.slots):
            return self
        return frame(registers, slots)

    def after(self, step: Step) -> "Frame":
        action, register, base, amount, written, _ = step
        if self is OUTERMOST:
            return self
        old = self.registers
        registers = {number: value for number, value in old.items() if not written >> number & 1}
        slots, sp = self.slots, self.sp
        result: int | Original | None = None
        if action is Action.LEAVE:
            action, register, sp = Action.POP, FP, _address(old, FP, 0)

        if action is Action.ADD:
            result = _address(old, base, amount) if amount else old.get(base)
            # Pointers to locals come and go, and the stack pointer is never restored from them.
            if isinstance(result, int) and result < -WORD and x86_64.CALLER_SAVED >> register & 1:
                result = None
        elif action is Action.LOAD and (address := _address(old, base, amount)) is not None:
            result = slots.get(address)
        elif action is Action.STORE and (address := _address(old, base, amount)) is not None:
            slots = _stored(slots, address, old.get(register))
        elif action is Action.PUSH and sp is not None:
            registers[SP] = sp - WORD
            slots = _stored(slots, sp - WORD, old.get(register))
        elif action is Action.POP and sp is not None and register != SP:
            registers[SP] = sp + WORD
            result = slots.get(sp)
        if result is not None and register != x86_64.NO_REGISTER:
            registers[register] = result

        top = registers.get(SP)
        if isinstance(top, int) and (action is Action.CALL or sp is None or top > sp):
            slots = {slot: value for slot, value in slots.items() if slot >= top}
        return self if registers == old and slots == self.slots else frame(registers, slots)


def frame(registers: Registers, slots: Slots) -> Frame:
    """Raises Contradiction if the CFA or a value of the caller's is lost."""
    if len(slots) > MAX_SLOTS:
        raise Contradiction
    places = {value: (Saved.IN_REGISTER + number, 0) for number, value in registers.items()}
    for slot in sorted(slots):
        places[slots[slot]] = (Saved.AT_CFA, slot)
    for home, value in ((FP, Original.FP), (BASE, Original.BASE)):
        if registers.get(home) is value:
            places[value] = (Saved.SAME, 0)
    try:
        ra, fp, base = places[Original.RA], places[Original.FP], places[Original.BASE]
    except KeyError:
        raise RegisterLost from None
    has_frame_pointer = registers.get(FP) == -2 * WORD and slots.get(-2 * WORD) is Original.FP
    for register in (FP if has_frame_pointer else SP, FP, BASE, *sorted(registers)):
        if isinstance(offset := registers.get(register), int):
            break
    else:
        raise StackLost
    rule = Rule(RuleKind.CFA, register, -offset, 0, 0, *ra, *fp, *base)
    return Frame(registers, slots, sum(1 << number for number in registers), rule)


def pushed(words: int) -> Rule:
    """For code that has only pushed some words since it was called."""
    return Rule(RuleKind.CFA, SP, (words + 1) * WORD, ra_saved=Saved.AT_CFA, ra_offset=-WORD)


ENTRY = frame({SP: -WORD, FP: Original.FP, BASE: Original.BASE}, {-WORD: Original.RA})
OUTERMOST = Frame({}, {}, 0, ROOT)


def from_rule(rule: Rule) -> Frame | None:
    """The frame that a plain row of CFI describes."""
    if rule.kind != RuleKind.CFA or rule.derefs or rule.ra_saved != Saved.AT_CFA:
        return None
    registers: Registers = {}
    slots = {rule.ra_offset: Original.RA}
    for home, value, saved, offset in (
        (FP, Original.FP, rule.fp_saved, rule.fp_offset),
        (BASE, Original.BASE, rule.base_saved, rule.base_offset),
    ):
        if saved == Saved.SAME:
            registers[home] = value
        elif saved == Saved.AT_CFA:
            slots[offset] = value
    try:
        return frame({**registers, rule.cfa_register: -rule.cfa_offset}, slots)
    except Contradiction:
        return None


def _address(registers: Registers, base: int, offset: int) -> int | None:
    value = registers.get(base)
    return value + offset if isinstance(value, int) else None


def _stored(slots: Slots, address: int, value: int | Original | None) -> Slots:
    slots = {slot: old for slot, old in slots.items() if not slot <= address < slot + WORD}
    if isinstance(value, Original):
        slots[address] = value
    return slots
