/* How targets end. ebpfprof/capture/process/exits.py reads the records. */
#pragma once

#include "include/output.h"

struct exit {
    u64 time;
    u64 peak_pages; /* 0 if the peak was that of an earlier program of the process */
    u32 pid;
    u16 code; /* as wait(2) gives it */
    u16 oom_victim;
    u8 name[16];
};
EXPORT(struct, exit);
RING(exits, 1 << 17);

/* For a process whose last thread is exiting. Since 6.1 the group has an exit code by then, however
 * its threads ended. The OOM killer leaves its victim's memory map in `oom_mm` for good. */
INLINE void report_exit(struct task_struct *task, u32 pid)
{
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process || !process->born)
        return;
    struct signal_struct *group = KERNEL_READ(task->signal);
    struct task_struct *leader = KERNEL_READ(task->group_leader);
    u64 peak = KERNEL_READ(group->maxrss);
    struct exit record = {
        .time = bpf_ktime_get_ns(),
        .peak_pages = peak > process->peak_at_exec ? peak : 0,
        .pid = pid,
        .code = KERNEL_READ(group->group_exit_code),
        .oom_victim = KERNEL_READ(group->oom_mm) != NULL,
    };
    bpf_probe_read_kernel(record.name, sizeof(record.name), leader->comm);
    /* The ring's second half is kept for those that a signal ended. */
    u64 used = bpf_ringbuf_query(&exits, RING_AVAILABLE_DATA);
    if (record.code & 0x7f || used < bpf_ringbuf_query(&exits, RING_SIZE) / 2)
        bpf_ringbuf_output(&exits, &record, sizeof(record), wakeup_if_filling(&exits));
}
