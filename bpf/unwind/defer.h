/* Sends a walk that met an unknown mapping, with the rest of its stack, to be finished later.
 * The copy stays in the collector's memory and is never stored. */
#pragma once

#include "unwind/uprobed.h"

/* How much is copied of a stack whose top is not known. */
#define UNBOUNDED_STACK_PAGES 16

/* 1 if the page was sent, 0 if it is not resident, -1 if the ring is full. */
VERIFIED_ONCE int send_stack_page(u64 key, u64 address)
{
    struct stack_page *page = bpf_ringbuf_reserve(&waiting_walks, sizeof(*page), 0);
    if (!page)
        return -1;
    if (bpf_probe_read_user(page->bytes, PAGE_SIZE, address)) {
        bpf_ringbuf_discard(page, RING_NO_WAKEUP);
        return 0;
    }
    page->key = key;
    page->address = address;
    restore_return_addresses(bpf_get_current_task_btf(), page->bytes, PAGE_SIZE, address);
    bpf_ringbuf_submit(page, RING_NO_WAKEUP);
    return 1;
}

struct stack_copy {
    u64 key;
    u64 start;
    bool bounded;
};

CALLBACK long copy_page(u32 index, struct stack_copy *copy)
{
    int sent = send_stack_page(copy->key, copy->start + (u64)index * PAGE_SIZE);
    /* Below a known top, a missing page is a buffer that was never touched. The first page may
     * hold nothing but the red zone. */
    return sent < 0 || (!sent && index && !copy->bounded);
}

CALLBACK long load_spilled_register(u32 number, struct walk **walk)
{
    u64 value = 0;
    if (read_register(*walk, number, &value))
        (*walk)->known &= ~(1 << number);
    u64 index = number;
    OPAQUE(index);
    (*walk)->registers[index % REGISTER_COUNT] = value;
    return 0;
}

VERIFIED_ONCE int send_walk_with_stack(struct walk *walk)
{
    if (!walk)
        return false;
    bpf_loop(REGISTER_COUNT, load_spilled_register, &walk, 0);
    walk->spilled = 0;

    struct task_struct *task = bpf_get_current_task_btf();
    struct stack_copy copy = {
        .key = walk->stack.key,
        .start = (walk->registers[REGISTER_SP] - RED_ZONE) & -(u64)PAGE_SIZE,
    };
    /* The C libraries put a thread's control block right above its stack. */
    u64 pages = (task->mm->start_stack - copy.start) / PAGE_SIZE + 1;
    u64 thread_pages = (THREAD_POINTER(task) - copy.start) / PAGE_SIZE + 1;
    if (thread_pages < pages)
        pages = thread_pages;
    copy.bounded = pages < 32 * MAX_DEFERRED_PAGES;
    if (pages > MAX_DEFERRED_PAGES)
        pages = copy.bounded ? MAX_DEFERRED_PAGES : UNBOUNDED_STACK_PAGES;
    bpf_loop(pages, copy_page, &copy, 0);

    u64 depth = walk->stack.depth;
    OPAQUE(depth);
    if (depth > MAX_FRAMES)
        return false;
    u64 size = __builtin_offsetof(struct walk, stack.frames) + depth * sizeof(u64);
    return bpf_ringbuf_output(&waiting_walks, walk, size, RING_FORCE_WAKEUP) == 0;
}
