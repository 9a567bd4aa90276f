/* Implements thread.h over copies of a thread's registers and pages.
 *
 * Fill `copied_thread` and `copied_pages`, and call `capture_stack`. If the walk needs a page that
 * is not there, it sets `missed` and sends nothing. The caller may add that page and walk again. */
#pragma once

#include "unwind/walk.h"

#define COPIED_PAGES 128

/* A copy runs on into the next page for the length of the longest read, so no read needs two. */
struct copied_page {
    u64 size; /* how much of `bytes` could be read */
    u8 bytes[PAGE_SIZE + WINDOW_BYTES];
};
MAP(copied_pages, MAP_ARRAY, u32, struct copied_page, COPIED_PAGES, 0);

struct copied_thread {
    struct cpu_registers registers;
    u64 thread_pointer;
    u64 mm;
    u64 main_stack_top;
    u64 has_user_stack;
    u64 missed; /* the first page that the walk lacked, or 0 */
    u64 page_count;
    u64 addresses[COPIED_PAGES];
    u64 found;
};
GLOBAL(struct copied_thread, copied_thread);

/* The kernel's address of the copy of some user memory, or 0. */
VERIFIED_ONCE u64 copy_of(u64 address, u64 size)
{
    struct copied_thread *thread = &copied_thread;
    u64 offset = address % PAGE_SIZE;
    if (thread->missed || address < PAGE_SIZE)
        return 0;
    u32 index = 0;
    while (index < COPIED_PAGES && index < thread->page_count &&
           thread->addresses[index] != address - offset)
        index++;
    struct copied_page *page = array_entry(&copied_pages, index);
    if (page && index >= thread->page_count)
        thread->missed = address - offset;
    if (!page || thread->missed || offset + size > page->size)
        return 0;
    return AS_NUMBER(page->bytes, thread->found) + offset;
}

INLINE enum thread_source thread_source(void)
{
    return COPIED_THREAD;
}

INLINE long read_memory(void *to, u32 size, u64 address)
{
    return bpf_probe_read_kernel(to, size, (void *)copy_of(address, size));
}

INLINE const struct cpu_registers *thread_registers(void)
{
    return &copied_thread.registers;
}

INLINE u64 thread_pointer(void)
{
    return copied_thread.thread_pointer;
}

INLINE u64 thread_mm(void)
{
    return copied_thread.mm;
}

INLINE bool enter_thread(struct walk *walk, const struct cpu_registers *registers)
{
    walk->stack_top = copied_thread.main_stack_top;
    walk->trampoline = 0; /* whoever copies a page puts its return addresses back */
    return copied_thread.has_user_stack;
}

INLINE bool send_record(void *record, u64 size)
{
    return !copied_thread.missed &&
           bpf_ringbuf_output(&stacks, record, size, wakeup_if_filling(&stacks)) == 0;
}

/* The thread can be walked again once the table is there. */
INLINE bool defer_walk(struct walk *walk)
{
    return false;
}
