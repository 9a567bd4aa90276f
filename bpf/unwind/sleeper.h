/* Walks a thread that is asleep.
 *
 * Only the program itself holds the pointer that reading another task's memory takes: Linux 6.1
 * cannot pass it to a global function. So the unwinder reads copies of pages. When it misses one,
 * the program copies that page and starts the walk again. */
#pragma once

#include "unwind/copied_thread.h"
#include "unwind/unwinder.h"

HELPER(141, long, bpf_get_task_stack, struct task_struct *task, void *buffer, u32 size, u64 flags);
HELPER(191, long, bpf_copy_from_user_task, void *to, u32 size, u64 from, struct task_struct *task,
       u64 flags);

/* There is one sweep at a time. */
struct sleeper {
    struct target target;
    u64 stack;
    u64 for_global_lock;
    struct walk walk;
};
GLOBAL(struct sleeper, sleeper);

OWN_FRAME void begin_sleeper(struct task_struct *task)
{
    struct copied_thread *thread = &copied_thread;
    bpf_probe_read_kernel(&thread->registers, sizeof(thread->registers), bpf_task_pt_regs(task));
    thread->thread_pointer = THREAD_POINTER(task);
    thread->mm = (u64)KERNEL_READ(task->mm);
    thread->main_stack_top = main_stack_top_of(task);
    thread->has_user_stack = task_has_user_stack(task, &thread->registers);
    thread->page_count = thread->missed = 0;
}

/* False if there is no reason or no room to walk again. */
OWN_FRAME bool copy_missed_page(struct task_struct *task)
{
    struct copied_thread *thread = &copied_thread;
    if (!thread->missed)
        return false;
    u64 index = thread->page_count, address = thread->missed;
    struct copied_page *page = array_entry(&copied_pages, index);
    OPAQUE(index);
    if (!page || index >= COPIED_PAGES)
        return false;
    thread->addresses[index] = address;
    thread->page_count++;
    thread->missed = page->size = 0;
    if (!bpf_copy_from_user_task(page->bytes, sizeof(page->bytes), address, task, 0))
        page->size = sizeof(page->bytes);
    else if (!bpf_copy_from_user_task(page->bytes, PAGE_SIZE, address, task, 0))
        page->size = PAGE_SIZE;
    restore_return_addresses(task, page->bytes, sizeof(page->bytes), address);
    return true;
}

CALLBACK long try_sleeper(u32 attempt, struct task_struct **task)
{
    struct walk *walk = &sleeper.walk;
    long kernel_bytes = bpf_get_task_stack(*task, walk->stack.frames, MAX_KERNEL_BYTES, 0);
    sleeper.stack = capture_stack(walk, &sleeper.target, kernel_bytes);
    return !copy_missed_page(*task);
}

/* As `capture_stack`, for `sleeper.target`. The result is void if the thread has run meanwhile. */
INLINE u64 capture_sleeper(struct task_struct *task)
{
    begin_sleeper(task);
    bpf_loop(COPIED_PAGES + 1, try_sleeper, &task, 0);
    return sleeper.stack;
}

CALLBACK long try_sleepers_lock(u32 attempt, struct task_struct **task)
{
    u64 futex = awaited_futex(&copied_thread.registers);
    sleeper.for_global_lock = is_global_lock(&sleeper.walk, &sleeper.target, futex, true);
    return !copy_missed_page(*task);
}

/* Call `begin_sleeper` first, and set `sleeper.target`. */
INLINE bool sleeper_awaits_global_lock(struct task_struct *task)
{
    bpf_loop(COPIED_PAGES + 1, try_sleepers_lock, &task, 0);
    return sleeper.for_global_lock;
}
