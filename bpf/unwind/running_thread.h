/* Implements thread.h for the thread that the program runs on. */
#pragma once

#include "unwind/defer.h"

INLINE enum thread_source thread_source(void)
{
    return RUNNING_THREAD;
}

INLINE long read_memory(void *to, u32 size, u64 address)
{
    return bpf_probe_read_user(to, size, address);
}

INLINE const struct cpu_registers *thread_registers(void)
{
    return bpf_task_pt_regs(bpf_get_current_task_btf());
}

INLINE u64 thread_pointer(void)
{
    return THREAD_POINTER(bpf_get_current_task_btf());
}

INLINE u64 thread_mm(void)
{
    return (u64)KERNEL_READ(bpf_get_current_task_btf()->mm);
}

INLINE bool enter_thread(struct walk *walk, const struct cpu_registers *registers)
{
    struct task_struct *task = bpf_get_current_task_btf();
    walk->stack_top = main_stack_top_of(task);
    leave_uprobe_code(walk);
    return task_has_user_stack(task, registers);
}

INLINE bool send_record(void *record, u64 size)
{
    return bpf_ringbuf_output(&stacks, record, size, wakeup_if_filling(&stacks)) == 0;
}

INLINE bool defer_walk(struct walk *walk)
{
    return send_walk_with_stack(walk);
}
