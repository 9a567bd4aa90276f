/* Finds the memory that was made for a thread's stack, to tell it from a coroutine's. */
#pragma once

#include "unwind/interpreted.h"

/* The kernel maps nothing else this close to the first thread's stack. */
#define MAIN_STACK_BYTES (128 << 20)
/* The block that holds a thread's stack ends no further than this above the thread pointer. */
#define CONTROL_BLOCK_BYTES (16 << 10)
#define SMALLEST_STACK_BYTES (16 << 10)

/* glibc and musl keep the start and size of a thread's block of memory side by side in its control
 * block, which is at the top of it. Where, depends on the version. */
INLINE bool take_stack_block(struct walk *walk, u64 start, u64 size)
{
    u64 top = thread_pointer();
    if (start >= top || size >= start || size < SMALLEST_STACK_BYTES ||
        start + size - top > CONTROL_BLOCK_BYTES)
        return false;
    walk->stack_block = (struct range){start, top - start};
    return true;
}

CALLBACK long try_stack_block(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    const struct memory_window *block = &walk->window;
    u64 at = thread_pointer() + index * 8;
    if (!look_at(&walk->window, at, 16, REACH_AHEAD))
        return 1;
    if (!take_stack_block(walk, window_word(block, at), window_word(block, at + 8)))
        return 0;
    cache_put(&thread_states, ~thread_key(walk), at);
    return 1;
}

/* Sets `stack_block`, which is empty for a thread that the C library did not start. */
VERIFIED_ONCE int find_stack_block(struct walk *walk)
{
    if (!walk)
        return 0;
    struct walk *context = walk;
    struct range *block = &walk->stack_block;
    u64 at = cache_get(&thread_states, ~thread_key(walk), 0);
    if (at && !read_memory(block, sizeof(*block), at) &&
        take_stack_block(walk, block->start, block->size))
        return 0;
    block->size = 0;
    bpf_loop(WINDOW_WORDS, try_stack_block, &context, 0);
    return 0;
}
