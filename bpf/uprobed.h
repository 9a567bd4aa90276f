/* Undoes, for the unwinder, what uprobes do to a thread's pc and return addresses. */
#pragma once

#include "walk.h"

/* MAX_URETPROBE_DEPTH in include/linux/uprobes.h */
#define MAX_PENDING_RETURNS 64

/* The page that holds the return trampoline, at its start, and instructions being stepped. */
INLINE u64 uprobe_page(struct task_struct *task)
{
    return task->utask ? task->mm->uprobes_state.xol_area->vaddr : 0;
}

/* The return address that a pending return probe took from the stack at `slot`, or 0. */
VERIFIED_ONCE u64 displaced_return_address(u64 slot)
{
    struct return_instance *pending = bpf_get_current_task_btf()->utask->return_instances;
    for (int i = 0; i < MAX_PENDING_RETURNS && pending; i++) {
        if (pending->stack == slot)
            return pending->orig_ret_vaddr;
        pending = pending->next;
    }
    return 0;
}

/* Moves a walk that starts in the uprobe page to the code that the thread is really running. */
INLINE void leave_uprobe_page(struct walk *walk, struct task_struct *task)
{
    if (task->utask->state == UTASK_SSTEP) {
        walk->pc = task->utask->vaddr;
        return;
    }
    struct return_instance *returning = task->utask->return_instances;
    if (returning && walk->pc - walk->trampoline < PAGE_SIZE) {
        walk->pc = returning->orig_ret_vaddr;
        walk->interrupted = false;
        walk->registers[REGISTER_SP] = returning->stack + sizeof(u64);
    }
}
