/* The unwinder, made to walk a thread that is asleep. Include this in place of unwinder.h.
 *
 * Only the program itself holds the pointer that reading another task's memory takes: Linux 6.1
 * cannot pass it to a global function. So the unwinder reads copies of pages. When it misses one,
 * the program copies that page and starts the walk again. */
#pragma once

#include "include/output.h"

#define SLEEPER_PAGES 128
/* No read is longer, so a copy that holds this much of the next page serves any. */
#define PAGE_OVERLAP 2048
_Static_assert(WINDOW_WORDS * 8 <= PAGE_OVERLAP, "the unwinder reads further ahead");
#define PATCHED_RETURNS 8

HELPER(141, long, bpf_get_task_stack, struct task_struct *task, void *buffer, u32 size, u64 flags);
HELPER(191, long, bpf_copy_from_user_task, void *to, u32 size, u64 from, struct task_struct *task,
       u64 flags);

struct copied_page {
    u64 size; /* that could be read */
    u8 bytes[PAGE_SIZE + PAGE_OVERLAP];
};
MAP(sleeper_pages, MAP_ARRAY, u32, struct copied_page, SLEEPER_PAGES, 0);

/* There is one sweep at a time. */
struct sleeper {
    struct cpu_registers registers; /* first, so that the two have one address */
    struct target target;
    u64 thread_pointer;
    u64 mm;
    u64 main_stack_top;
    u64 stack;
    u64 for_global_lock;
    u64 missed; /* the first page that the walk lacked, or 0 */
    u64 page_count;
    u64 addresses[SLEEPER_PAGES];
    union {
        const u8 *pointer;
        u64 number; /* a global function can return nothing else */
    } found;
    struct walk walk;
};
MAP(sleepers, MAP_ARRAY, u32, struct sleeper, 1, 0);

/* The kernel address of the copy of some user memory, or 0. */
VERIFIED_ONCE u64 copy_of(u64 address, u64 size)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    u64 offset = address % PAGE_SIZE;
    if (!sleeper || sleeper->missed || address < PAGE_SIZE)
        return 0;
    u32 index = 0;
    while (index < SLEEPER_PAGES && index < sleeper->page_count &&
           sleeper->addresses[index] != address - offset)
        index++;
    struct copied_page *page = array_entry(&sleeper_pages, index);
    if (page && index >= sleeper->page_count)
        sleeper->missed = address - offset;
    if (!page || sleeper->missed || offset + size > page->size)
        return 0;
    sleeper->found.pointer = page->bytes;
    return *(volatile u64 *)&sleeper->found.number + offset;
}

VERIFIED_ONCE int missed_a_page(void)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    return !sleeper || sleeper->missed;
}

VERIFIED_ONCE u64 sleeper_thread_pointer(void)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    return sleeper ? sleeper->thread_pointer : 0;
}

VERIFIED_ONCE u64 sleeper_mm(void)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    return sleeper ? sleeper->mm : 0;
}

VERIFIED_ONCE u64 sleeper_main_stack_top(void)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    return sleeper ? sleeper->main_stack_top : 0;
}

/* Puts back the return addresses that pending return probes have taken from this page. */
INLINE void restore_returns(struct task_struct *task, struct copied_page *page, u64 address)
{
    struct return_instance *pending = task->utask->return_instances;
    u64 trampoline = task->mm->uprobes_state.xol_area->vaddr;
    for (int i = 0; i < PATCHED_RETURNS && pending; i++, pending = pending->next) {
        u64 offset = pending->stack - address;
        OPAQUE(offset);
        if (offset <= sizeof(page->bytes) - 8 && *(u64 *)(page->bytes + offset) == trampoline)
            *(u64 *)(page->bytes + offset) = pending->orig_ret_vaddr;
    }
}

INLINE void copy_missed_page(struct sleeper *sleeper, struct task_struct *task)
{
    u64 index = sleeper->page_count, address = sleeper->missed;
    struct copied_page *page = array_entry(&sleeper_pages, index);
    OPAQUE(index);
    if (!page || index >= SLEEPER_PAGES)
        return;
    sleeper->addresses[index] = address;
    sleeper->page_count++;
    sleeper->missed = page->size = 0;
    if (!bpf_copy_from_user_task(page->bytes, sizeof(page->bytes), address, task, 0))
        page->size = sizeof(page->bytes);
    else if (!bpf_copy_from_user_task(page->bytes, PAGE_SIZE, address, task, 0))
        page->size = PAGE_SIZE;
    restore_returns(task, page, address);
}

INLINE void begin_sleeper(struct sleeper *sleeper, struct task_struct *task)
{
    bpf_probe_read_kernel(&sleeper->registers, sizeof(sleeper->registers), bpf_task_pt_regs(task));
    sleeper->thread_pointer = THREAD_POINTER(task);
    sleeper->mm = (u64)KERNEL_READ(task->mm);
    sleeper->main_stack_top = MAIN_STACK_TOP(task);
    sleeper->page_count = sleeper->missed = 0;
}

/* What the unwinder would ask of the running thread. */
#define bpf_probe_read_user(to, size, from)                                                        \
    bpf_probe_read_kernel(to, size, (void *)copy_of(from, size))
#define bpf_get_stack bpf_get_task_stack
#define bpf_task_pt_regs(task) array_entry(&sleepers, 0)
#undef THREAD_POINTER
#define THREAD_POINTER(task) ((void)(task), sleeper_thread_pointer())
#define TARGET_MM() ((struct mm_struct *)sleeper_mm())
#undef MAIN_STACK_TOP
#define MAIN_STACK_TOP(task) ((void)(task), sleeper_main_stack_top())
/* A walk that missed a page must leave no trace. */
#define READS_ALL_MEMORY false
#define bpf_ringbuf_output(...) (missed_a_page() ? -1 : bpf_ringbuf_output(__VA_ARGS__))

#include "unwind/defer.h"
#include "unwind/interpreted.h"

/* A sleeper can be walked again once the table is there. */
#define defer_walk(walk) false
/* A miss says nothing against an interpreter's offsets. */
#undef COUNTED_WALKS
#define COUNTED_WALKS 0

#include "unwind/unwinder.h"

CALLBACK long try_sleeper(u32 attempt, struct task_struct **task)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    if (!sleeper)
        return 1;
    sleeper->stack = capture_stack(&sleeper->walk, &sleeper->target, *task);
    if (!sleeper->missed)
        return 1;
    copy_missed_page(sleeper, *task);
    return 0;
}

/* As `capture_stack`, for `sleeper->target`. The result is void if the thread has run meanwhile. */
INLINE u64 capture_sleeper(struct sleeper *sleeper, struct task_struct *task)
{
    begin_sleeper(sleeper, task);
    bpf_loop(SLEEPER_PAGES + 1, try_sleeper, &task, 0);
    return sleeper->stack;
}

CALLBACK long try_sleepers_lock(u32 attempt, struct task_struct **task)
{
    struct sleeper *sleeper = array_entry(&sleepers, 0);
    if (!sleeper)
        return 1;
    u64 futex = awaited_futex(&sleeper->registers);
    sleeper->for_global_lock = is_global_lock(&sleeper->walk, &sleeper->target, futex, true);
    if (!sleeper->missed)
        return 1;
    copy_missed_page(sleeper, *task);
    return 0;
}

/* After `begin_sleeper`, for `sleeper->target`. */
INLINE bool sleeper_awaits_global_lock(struct sleeper *sleeper, struct task_struct *task)
{
    bpf_loop(SLEEPER_PAGES + 1, try_sleepers_lock, &task, 0);
    return sleeper->for_global_lock;
}
