"""What reading a binary needs to know about x86-64."""

import re

ELF_MACHINE = 62
WORD = 8

# DWARF register numbers, from the System V ABI.
AX, DX, CX, BASE, SI, DI, FP, SP = range(8)
RA = 16
GENERAL_REGISTERS = 16

PLT_EXPRESSION = re.compile(
    rb"\x77([\x00-\x3f])\x80\x00\x3f\x1a([\x30-\x3f])\x2a\x33\x24\x22", re.DOTALL
)
"""`rsp + A + (((rip & 15) >= B) << 3)`, with A as a SLEB128 and B as a DW_OP_lit."""

UCONTEXT_SP, UCONTEXT_PC = 160, 168
"""Offsets in the kernel's `struct ucontext`."""

SIGRETURN_CODE = (b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", b"\xb8\x0f\x00\x00\x00\x0f\x05")
"""`mov $SYS_rt_sigreturn, %rax` or `%eax`, then `syscall`."""
