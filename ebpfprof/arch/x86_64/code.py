"""x86-64's implementation of `MachineCode`."""

from ebpfprof.arch.machine_code import MachineCode
from ebpfprof.arch.x86_64 import block_flow, instructions, memory_calls, operands, plt
from ebpfprof.arch.x86_64.unwind import stubs, synthesis

MACHINE_CODE = MachineCode(
    decode=instructions.decode,
    direct_calls=memory_calls.direct_calls,
    memory_calls=memory_calls.memory_calls,
    call_before=block_flow.call_before,
    transfers=block_flow.transfers,
    follow_result=block_flow.follow_result,
    size_sources=block_flow.size_sources,
    used_fields=lambda elf, start, size: operands.operands(elf, start, size).fields,
    checks_syscall_result=instructions.CHECKS_SYSCALL_RESULT.match,
    plt_slot=plt.slot_of_stub,
    marker_operand=operands.marker_operand,
    cfa_idiom=stubs.cfa_idiom,
    correct_rows=stubs.correct_libc,
    derive_rows=synthesis.add_synthesised,
)
