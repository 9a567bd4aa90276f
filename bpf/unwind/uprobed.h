/* Undoes, for the unwinder, what uprobes do to a thread's pc and return addresses. */
#pragma once

#include "unwind/walk.h"

/* MAX_URETPROBE_DEPTH in include/linux/uprobes.h */
#define MAX_PENDING_RETURNS 64
#define MAX_RESTORED_RETURNS 8
#define MAX_INSTRUCTION_SIZE 15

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

/* Puts return addresses back in a copy of a stack page, which is walked when they are long gone. */
INLINE void restore_return_addresses(struct task_struct *task, u8 *copy, u64 size, u64 address)
{
    struct return_instance *pending = task->utask->return_instances;
    for (int i = 0; i < MAX_RESTORED_RETURNS && pending; i++, pending = pending->next) {
        u64 offset = pending->stack - address;
        OPAQUE(offset);
        if (offset <= size - sizeof(u64) && *(u64 *)(copy + offset) == uprobe_page(task))
            *(u64 *)(copy + offset) = pending->orig_ret_vaddr;
    }
}

INLINE void leave_trampoline(struct walk *walk)
{
    /* While the handlers run, the kernel has taken off what the trampoline pushed. */
    u64 slot = walk->registers[REGISTER_SP] - sizeof(u64);
    u64 address = displaced_return_address(slot);
    if (!address) {
        slot += trampoline_pushed_bytes(walk->pc - walk->trampoline);
        address = displaced_return_address(slot);
    }
    /* After them it puts the address back, for the trampoline to return to. */
    if (!address)
        bpf_probe_read_user(&address, sizeof(address), slot);
    walk->pc = address;
    walk->interrupted = false;
    walk->registers[REGISTER_SP] = slot + sizeof(u64);
}

/* Moves the start of a walk to the code that the thread is really running. */
VERIFIED_ONCE int leave_uprobe_code(struct walk *walk)
{
    struct task_struct *task = bpf_get_current_task_btf();
    if (!walk)
        return 0;
    walk->trampoline = uprobe_page(task);
    if (!task->utask)
        return 0;
    if (walk->probed) {
        walk->interrupted &= !walk->returned;
        return 0;
    }
    u64 stepping = task->utask->xol_vaddr;
    if (stepping && walk->pc - stepping <= MAX_INSTRUCTION_SIZE)
        walk->pc += task->utask->vaddr - stepping;
    else if (walk->trampoline && walk->pc - walk->trampoline < TRAMPOLINE_SIZE)
        leave_trampoline(walk);
    else if (has_just_trapped(walk->pc, walk->registers))
        walk->pc -= BREAKPOINT_SIZE;
    return 0;
}
