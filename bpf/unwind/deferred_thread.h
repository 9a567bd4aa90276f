/* Implements thread.h for a walk that defer.h sent up. Such a walk has started already and sends
 * nothing, so only its memory is needed, and the copy of its stack is all there is of that. */
#pragma once

#include "unwind/walk.h"

/* The root process puts the walk and the copy here, and runs `replay_walk`. */
struct replay {
    u64 start;
    u64 size;
    u64 found;
    u8 bytes[MAX_DEFERRED_PAGES * PAGE_SIZE];
    struct walk walk;
};
GLOBAL(struct replay, replay);

/* The kernel's address of the copy of some of the stack, or 0. Inlined, its branches would double
 * the paths that the verifier of 6.1 follows, at each read. */
VERIFIED_ONCE u64 copy_of(u64 address, u64 size)
{
    u64 offset = address - replay.start;
    if (offset >= replay.size || offset + size > replay.size)
        return 0;
    return AS_NUMBER(replay.bytes, replay.found) + offset;
}

INLINE enum thread_source thread_source(void)
{
    return DEFERRED_THREAD;
}

INLINE long read_memory(void *to, u32 size, u64 address)
{
    return bpf_probe_read_kernel(to, size, (void *)copy_of(address, size));
}

INLINE const struct cpu_registers *thread_registers(void)
{
    return NULL;
}

INLINE u64 thread_pointer(void)
{
    return 0;
}

INLINE u64 thread_mm(void)
{
    return 0;
}

INLINE bool enter_thread(struct walk *walk, const struct cpu_registers *registers)
{
    return false;
}

INLINE bool send_record(void *record, u64 size)
{
    return false;
}

INLINE bool defer_walk(struct walk *walk)
{
    return false;
}
