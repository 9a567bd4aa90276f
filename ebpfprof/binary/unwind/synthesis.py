"""Rows for machine code that has no CFI: where to start following it, and with what frame."""

from ebpfprof.binary import x86_64
from ebpfprof.binary.elf import ElfFile
from ebpfprof.binary.unwind.flow import Flow, Proof
from ebpfprof.binary.unwind.frame import ENTRY, OUTERMOST, Frame, from_rule
from ebpfprof.binary.unwind.gaps import Gap, find_gaps, function_starts
from ebpfprof.binary.unwind.stubs import add_stubs
from ebpfprof.binary.unwind.table import TableBuilder
from ebpfprof.binary.x86_64 import Action

SWITCHES_TRIED = 3


def add_synthesised(builder: TableBuilder, elf: ElfFile, debug: ElfFile | None) -> None:
    gaps = find_gaps(builder, elf)
    if add_stubs(builder, gaps):
        gaps = find_gaps(builder, elf)
    if not gaps:
        return
    starts = function_starts([elf, debug] if debug else [elf], gaps)
    flow = Flow(builder, gaps, starts)
    # Some libraries have an entry point that is an ordinary function. Its return gives it away.
    flow.follow(elf.entry, OUTERMOST, Proof.NOTHING)
    _follow_pending(flow)
    # Small gaps first: they hold the start-up code, and a large one may use up the budget.
    for each in sorted(gaps, key=lambda gap: len(gap.code)):
        _sweep(flow, each)
    rows = [
        row for row in flow.ranges() if (gap := flow.gap_at(row[0])) and not flow.is_foreign(gap)
    ]
    builder.add_ranges(rows)


def _follow_pending(flow: Flow) -> None:
    while flow.pending and flow.steps_left > 0:
        flow.follow(flow.pending.popleft(), ENTRY, Proof.NOTHING)


def _sweep(flow: Flow, gap: Gap) -> None:
    """Try what nothing has led to: cases of a switch, and functions called through pointers."""
    switches: list[Frame] = []
    # The FDE before may end early, as in glibc's clone.
    if gap.past_padding(gap.start) == gap.start:
        switches += filter(None, [from_rule(flow.builder.rule_at(gap.start - 1))])
    address, frames = gap.start, flow.frames
    while address < gap.end and flow.steps_left > 0 and not flow.is_foreign(gap):
        if address in flow.starts:
            switches = []
        if address in frames:
            address += frames[address][1]
            if (frame := flow.switches.get(address)) and frame.sp != ENTRY.sp:
                others = [other for other in switches if other.rule != frame.rule]
                switches = [frame, *others][:SWITCHES_TRIED]
        elif (landing := gap.past_padding(address)) != address:
            address = landing
        elif any(flow.follow(address, frame, Proof.RETURN) for frame in switches):
            _follow_pending(flow)
        elif address not in flow.starts and flow.follow(address, ENTRY, Proof.CALL):
            _follow_pending(flow)
        else:
            address = _next_candidate(flow, gap, address)


def _next_candidate(flow: Flow, gap: Gap, address: int) -> int:
    """The next address that the instruction before it does not run into."""
    for action, _, _, _, _, size in flow.disassembler.steps(gap.code, gap.start, address):
        flow.steps_left -= 1
        if action is Action.INVALID or flow.steps_left < 0:
            break
        address += size
        if (
            action in (Action.JUMP, Action.RETURN, Action.TRAP, Action.CALL)
            or address in flow.frames
        ):
            return address
    # This is data. Code starts again at an aligned address, after padding.
    alignment = x86_64.CODE_ALIGNMENT
    for candidate in range((address + alignment) & -alignment, gap.end, alignment):
        at = candidate - gap.start
        if candidate in flow.frames or x86_64.PADDING_END.search(gap.code, max(at - 8, 0), at):
            return candidate
    return gap.end
