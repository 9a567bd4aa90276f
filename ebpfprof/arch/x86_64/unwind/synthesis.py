"""Rows for machine code that has no CFI: where to start following it, and with what frame."""

from ebpfprof.arch.x86_64 import disassembly as x86_64
from ebpfprof.arch.x86_64.disassembly import Action
from ebpfprof.arch.x86_64.unwind.frame import ENTRY, OUTERMOST, Frame, from_rule
from ebpfprof.arch.x86_64.unwind.functions import FunctionFollower, Proof
from ebpfprof.arch.x86_64.unwind.gaps import Gap, find_gaps, function_starts
from ebpfprof.arch.x86_64.unwind.regions import Explorer
from ebpfprof.arch.x86_64.unwind.stubs import add_stubs
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind.table import TableBuilder

SWITCHES_TRIED = 3


def add_synthesised(builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
    gaps = find_gaps(builder, elf)
    if add_stubs(builder, gaps):
        gaps = find_gaps(builder, elf)
    if not gaps:
        return
    starts = function_starts([elf, debug] if debug else [elf], gaps)
    follower = FunctionFollower(Explorer(builder, gaps, starts))
    # Some libraries have an entry point that is an ordinary function. Its return gives it away.
    follower.follow(elf.entry, OUTERMOST, Proof.NOTHING)
    _follow_pending(follower)
    # Small gaps first: they hold the start-up code, and a large one may use up the budget.
    for gap in sorted(gaps, key=lambda gap: len(gap.code)):
        _sweep(follower, gap)
    builder.add_ranges(list(follower.ranges()))


def _follow_pending(follower: FunctionFollower) -> None:
    while follower.pending and follower.explorer.steps_left > 0:
        follower.follow(follower.pending.popleft(), ENTRY, Proof.NOTHING)


def _sweep(follower: FunctionFollower, gap: Gap) -> None:
    """Try what nothing has led to: cases of a switch, and functions called through pointers."""
    explorer, address = follower.explorer, gap.start
    # The FDE before may end early, as in glibc's clone.
    before = from_rule(explorer.builder.rule_at(gap.start - 1))
    switches = [before] if before and gap.past_padding(address) == address else []
    while address < gap.end and explorer.steps_left > 0:
        if address in explorer.starts:
            switches = []
        if address in explorer.kept:
            address += explorer.kept[address][1]
            frame = follower.switches.get(address)
            if frame and frame.rule not in (ENTRY.rule, OUTERMOST.rule):
                others = [other for other in switches if other.rule != frame.rule]
                switches = [frame, *others][:SWITCHES_TRIED]
        elif follower.is_foreign(gap):
            return
        elif (landing := gap.past_padding(address)) != address:
            address = landing
        elif address not in explorer.starts and _guess(follower, address, switches):
            _follow_pending(follower)
        else:
            address = _next_candidate(explorer, gap, address)


def _guess(follower: FunctionFollower, address: int, switches: list[Frame]) -> bool:
    if any(follower.follow(address, frame, Proof.RETURN) for frame in switches):
        return True
    # After a switch, what looks like a thunk may be a case of an interpreter's loop.
    return follower.follow(address, ENTRY, Proof.CALL if switches else Proof.THUNK)


def _next_candidate(explorer: Explorer, gap: Gap, address: int) -> int:
    """The next address that the instruction before it need not run into."""
    for action, _, _, _, _, size in x86_64.steps(gap.code, gap.start, address):
        explorer.steps_left -= 1
        if action is Action.INVALID or explorer.steps_left < 0:
            break
        address += size
        if action > Action.BRANCH or address in explorer.kept:
            return address
    # This is data. Code starts again at an aligned address, after padding.
    alignment = x86_64.CODE_ALIGNMENT
    for candidate in range((address + alignment) & -alignment, gap.end, alignment):
        at = candidate - gap.start
        if candidate in explorer.kept or x86_64.PADDING_END.search(gap.code, max(at - 8, 0), at):
            return candidate
    return gap.end
