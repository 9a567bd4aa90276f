/* x86-64's registers, calls and traps. Included by kernel.h. */
#pragma once

/* The kernel's struct pt_regs, whose layout is ABI. */
struct cpu_registers {
    u64 r15, r14, r13, r12, rbp, rbx, r11, r10, r9, r8, rax, rcx, rdx, rsi, rdi;
    u64 syscall_number, rip, cs, flags, rsp, ss;
};

struct thread_struct {
    unsigned long fsbase;
} RELOCATED;

/* DWARF register numbers. The stack pointer, the frame pointer and one more base of CFAs are
 * tracked through every frame; the others are known where code was interrupted. */
enum {
    REGISTER_BASE = 3,
    REGISTER_FP = 6,
    REGISTER_SP = 7,
    REGISTER_COUNT = 16
};

/* A function may keep data this far below the stack pointer. */
#define RED_ZONE 128
/* A frame pointer points at the caller's frame pointer, and the return address follows. */
#define FRAME_RECORD_SIZE 16

/* The stack pointer is a multiple of this before a call. */
#define CALL_ALIGNMENT 16

#define THREAD_POINTER(task) ((task)->thread.fsbase)
#define PROGRAM_COUNTER(registers) ((registers)->rip)
#define STACK_POINTER(registers) ((registers)->rsp)

INLINE bool in_user_mode(const struct cpu_registers *registers)
{
    return registers->cs & 3;
}

INLINE bool in_32_bit_mode(const struct cpu_registers *registers)
{
    return (u16)registers->cs == 0x23; /* __USER32_CS */
}

/* `syscall` leaves the address after it in rcx. Signal delivery and exec move the pc away. */
INLINE bool returns_from_syscall(const struct cpu_registers *registers)
{
    return (s64)registers->syscall_number >= 0 && registers->rcx == registers->rip;
}

/* clone or clone3 has returned 0, and the child has yet to run its first instruction. */
INLINE bool returns_as_clone(const struct cpu_registers *registers)
{
    return (registers->syscall_number == 56 || registers->syscall_number == 435) && !registers->rax;
}

INLINE void to_dwarf_order(u64 *to, const struct cpu_registers *from)
{
    to[0] = from->rax, to[1] = from->rdx, to[2] = from->rcx, to[3] = from->rbx;
    to[4] = from->rsi, to[5] = from->rdi, to[6] = from->rbp, to[7] = from->rsp;
    to[8] = from->r8, to[9] = from->r9, to[10] = from->r10, to[11] = from->r11;
    to[12] = from->r12, to[13] = from->r13, to[14] = from->r14, to[15] = from->r15;
}

/* Fills in where a ucontext keeps each register, and returns where it keeps the pc. The order is
 * that of struct sigcontext, which lies 40 bytes in. */
INLINE u64 locate_in_ucontext(u64 *to, u64 ucontext)
{
    const u8 slots[REGISTER_COUNT] = {13, 12, 14, 11, 9, 8, 10, 15, 0, 1, 2, 3, 4, 5, 6, 7};
    u64 sigcontext = ucontext + 40;
#pragma unroll
    for (int i = 0; i < REGISTER_COUNT; i++)
        to[i] = sigcontext + slots[i] * 8;
    return sigcontext + 16 * 8;
}

/* A PLT entry is 16 bytes long and pushes one word, `push_end` bytes in. */
INLINE u64 plt_pushed_bytes(u64 pc, u32 push_end)
{
    return (pc & 15) >= push_end ? 8 : 0;
}

enum {
    NO_CALL,
    COMPUTED_CALL,
    UNSEEN_CALL /* the bytes are not at hand */
};

/* The target of the call that returns to `address`, given the eight bytes before that. */
INLINE u64 decode_call(u64 code, u64 address)
{
    if ((u8)(code >> 24) == 0xe8)
        return address + (s32)(code >> 32);
    /* Otherwise it is 0xff and a ModRM byte with 2 in its middle field, which tells the size. */
    u16 two = code >> 48, three = code >> 40, four = code >> 32, six = code >> 16,
        seven = code >> 8;
    bool computed = (two & 0x38ff) == 0x10ff || (three & 0xb8ff) == 0x10ff || four == 0x54ff ||
                    six == 0x15ff || (six & 0xf8ff) == 0x90ff || (seven & 0x7fff) == 0x14ff;
    return computed ? COMPUTED_CALL : NO_CALL;
}

#define SYSCALL_WAIT4 61
#define SYSCALL_FUTEX 202
#define SYSCALL_WAITID 247
#define SYSCALL_ARGUMENT_0(registers) ((registers)->rdi)
#define SYSCALL_ARGUMENT_1(registers) ((registers)->rsi)
#define SYSCALL_ARGUMENT_2(registers) ((registers)->rdx)

#define FIRST_ARGUMENT rdi
#define RETURN_VALUE(registers) ((registers)->rax)
#define BREAKPOINT_SIZE 1
#define TRAMPOLINE_SIZE 17

/* Since Linux 6.11 the return trampoline is `push %rax; push %rcx; push %r11; mov; syscall;
 * pop %r11; pop %rcx; ret`. Before, it is a breakpoint, and a return instance is found at once. */
INLINE u64 trampoline_pushed_bytes(u64 offset)
{
    return offset <= 2 ? 8 * offset : offset <= 13 ? 24 : offset == 15 ? 16 : 8;
}

/* Whether the pc is past a breakpoint whose instruction has yet to run. That matters for a one-byte
 * push, and then the top of the stack tells. Functions are aligned, and padded with breakpoints. */
INLINE bool has_just_trapped(u64 pc, const u64 *registers)
{
    u64 word = 0;
    bpf_probe_read_user(&word, 1, pc - 1);
    if (word != 0xcc || pc % 16 == 0 || bpf_probe_read_user(&word, 8, registers[REGISTER_SP]))
        return false;
    return word != registers[REGISTER_FP] && word != registers[REGISTER_BASE] &&
           word != registers[0] && word != registers[2];
}

/* `condition` is the low four bits of the branch's opcode. The last of them negates. */
INLINE bool branch_is_taken(u8 condition, u64 flags)
{
    u64 carry = flags & 1, parity = flags >> 2 & 1, zero = flags >> 6 & 1, sign = flags >> 7 & 1;
    u64 overflow = flags >> 11 & 1, less = sign ^ overflow;
    u64 truths = overflow | carry << 1 | zero << 2 | (carry | zero) << 3 | sign << 4 | parity << 5 |
                 less << 6 | (less | zero) << 7;
    return (truths >> (condition >> 1 & 7) ^ condition) & 1;
}
