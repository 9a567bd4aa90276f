/* From include/uapi/linux/futex.h. */
#pragma once

#include "include/kernel.h"

enum {
    FUTEX_WAIT = 0,
    FUTEX_LOCK_PI = 6,
    FUTEX_WAIT_BITSET = 9,
    FUTEX_LOCK_PI2 = 13,
    FUTEX_PRIVATE = 128,
};
#define FUTEX_WAITERS 0x80000000
#define FUTEX_OWNER 0x3fffffff

/* The futex that a thread with these registers waits on, or 0. */
INLINE u64 awaited_futex(const struct cpu_registers *registers)
{
    u32 operation = (u32)SYSCALL_ARGUMENT_1(registers) % FUTEX_PRIVATE;
    bool waits = operation == FUTEX_WAIT || operation == FUTEX_WAIT_BITSET;
    return waits && registers->syscall_number == SYSCALL_FUTEX ? SYSCALL_ARGUMENT_0(registers) : 0;
}
