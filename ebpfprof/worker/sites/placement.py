"""Chooses the instructions that stand for a function's entry."""

from collections.abc import Iterator, Sequence
from typing import Any

from ebpfprof.arch.machine_code import Flow, Instruction
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.sites import Argument, Site
from ebpfprof.worker.sites.body import SP, Body
from ebpfprof.worker.sites.rseq import is_critical

_MAX_PROLOGUE = 32
MAX_OFFSET = 1 << 30


def file_offset(elf: ElfFile, address: int, executable: bool = True) -> int | None:
    """None unless the file has that byte, and the kernel may change it in the target."""
    if is_critical(elf, address):
        return None
    for segment in elf.segments:
        if 0 <= address - segment.address < segment.size and segment.executable == executable:
            offset = segment.offset + address - segment.address
            return offset if offset < elf.size else None
    return None


def site_at(elf: ElfFile, here: Instruction, **fields: Any) -> Site | None:
    """None if the instruction cannot be probed."""
    offset = file_offset(elf, here.address) if here.probeable else None
    return None if offset is None else Site(here.address, offset, here.emulated, **fields)


def cheapest(sites: Sequence[Site]) -> Site | None:
    return min(sites, key=lambda site: not site.emulated, default=None)


def entry_sites(body: Body, registers: Sequence[str], stack_grows: bool) -> Iterator[Site]:
    """Instructions that each call runs exactly once, while its arguments are still in registers."""
    start = _after_stack_check(body) if stack_grows else body.start
    # What each register holds: the value that some register had at the entry, plus a constant.
    holds = {name: (name, 0) for name in (*registers, SP)}
    address, targets = start, body.targets
    for _ in range(_MAX_PROLOGUE):
        here, offset = body.instructions.get(address), file_offset(body.elf, address)
        if here is None or offset is None or (address != start and address in targets):
            return
        places = {origin: Argument(name, -added) for name, (origin, added) in holds.items()}
        if holds.get(SP, ("",))[0] != SP or not places.keys() >= set(registers):
            return
        if here.probeable:
            arguments = tuple(places[name] for name in registers)
            yield Site(address, offset, here.emulated, -holds[SP][1], arguments)
        written, copy, stores = here.effect
        # After a store another thread may act on the call before the probe has seen it.
        if here.flow is not Flow.NEXT or stores:
            return
        source = holds.get(copy[1]) if copy else None
        holds = {name: held for name, held in holds.items() if name not in written}
        if copy and source and abs(source[1] + copy[2]) < MAX_OFFSET:
            holds[copy[0]] = source[0], source[1] + copy[2]
        address = here.end


def _after_stack_check(body: Body) -> int:
    """Where stacks grow, a function starts again after it has grown its own or was preempted."""
    start = address = body.start
    while (here := body.instructions.get(address)) and address - body.start < _MAX_PROLOGUE:
        if here.flow is Flow.BRANCH and _restarts(body, here):
            start = here.end
        elif here.flow is not Flow.NEXT:
            break
        address = here.end
    return start


def _restarts(body: Body, branch: Instruction) -> bool:
    here = body.instructions.get(branch.target)
    while here and here.flow in (Flow.NEXT, Flow.CALL):
        here = body.instructions.get(here.end)
    return bool(here and here.flow is Flow.JUMP and here.target == body.start)
