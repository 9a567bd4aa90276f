/* Follows targets through fork, exec and exit, and holds the programs that the collector runs by
 * hand. This object is loaded first. The others share its maps. */
#include "include/alerts.h"
#include "include/allocated.h"
#include "include/exits.h"
#include "include/fault_counts.h"
#include "include/held_locks.h"
#include "unwind/running_thread.h"
#include "unwind/unwinder.h" /* for its maps and types */

/* The collector sets it to be woken by the next fork or exec of a target. */
GLOBAL(u64, doorbell);

INLINE void ring_doorbell(void)
{
    if (doorbell) {
        doorbell = false;
        wake_collector();
    }
}

/* Every fork on the host runs it, with cold caches, so a stranger's calls few helpers. */
SEC("raw_tp/sched_process_fork")
int follow_fork(struct raw_arguments *arguments)
{
    struct task_struct *forking = bpf_get_current_task_btf();
    struct task_struct *forked = (void *)arguments->values[1];
    u32 parent_pid = in_pid_namespace ? process_id(forking) : forking->tgid;
    u32 child_pid = process_id(forked);
    struct process *parent = bpf_map_lookup_elem(&processes, &parent_pid);
    if (parent)
        notice_spawn();
    if (child_pid == parent_pid || !child_pid)
        return 0;
    if (parent && KERNEL_READ(forking->mm) != KERNEL_READ(forked->mm)) {
        __sync_fetch_and_add(&parent->copies, 1);
        if (!bpf_map_delete_elem(&watched_forks, &parent_pid))
            alert(parent_pid, ALERT_FORKED);
    }
    if (!parent || system_wide) {
        /* A stranger may be given the PID of a target that has exited. */
        if (bpf_map_lookup_elem(&processes, &child_pid))
            bpf_map_delete_elem(&processes, &child_pid);
        return 0;
    }
    u64 now = bpf_ktime_get_ns();
    struct process child = {.born = now, .as_of = now + 1, .layout = current_layout(parent)};
    bpf_map_update_elem(&processes, &child_pid, &child, UPDATE_ANY);
    ring_doorbell();
    return 0;
}

SEC("raw_tp/sched_process_exec")
int follow_exec(struct raw_arguments *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    u32 pid = process_id(task);
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (process) {
        process->born = bpf_ktime_get_ns();
        process->copies = 0;
        process->peak_at_exec = task->signal->maxrss;
        ring_doorbell();
    }
    return 0;
}

/* Every exit on the host runs it. So all that want exits share it, and a stranger's makes at most
 * one lookup. */
SEC("raw_tp/sched_process_exit")
int follow_exit(struct raw_arguments *arguments)
{
    if (fault_control.since) {
        struct target target;
        if (!find_target(&target))
            return 0;
        settle_faults(target);
    }
    struct task_struct *task = bpf_get_current_task_btf();
    if (task->signal->live.counter)
        return 0;
    u32 pid = in_pid_namespace ? process_id(task) : task->tgid;
    /* One that has never been sampled matters if a signal ended it. */
    if (!system_wide || !(task->signal->group_exit_code & 0x7f) || admit(pid))
        report_exit(task, pid);
    return 0;
}

/* The OOM killer marks its victim after it has sent the signal, so the exit may have been reported
 * by now. A kernel that passes a PID here holds the victim back until it is marked. */
SEC("raw_tp/mark_victim")
int follow_oom_kill(struct raw_arguments *arguments)
{
    struct task_struct *task = (void *)arguments->values[0];
    if (arguments->values[0] >> 32) {
        struct signal_struct *group = KERNEL_READ(task->signal);
        if (!KERNEL_READ(group->live.counter))
            report_exit(task, process_id(task));
    }
    return 0;
}

SEC("raw_tp")
int learn_namespace(struct raw_arguments *arguments)
{
    struct task_struct *task = bpf_get_current_task_btf();
    struct pid *pid = KERNEL_READ(task->thread_pid);
    own_namespace.level = KERNEL_READ(pid->level);
    own_namespace.namespace = upid_at_level(pid, own_namespace.level).ns;
    return 0;
}

/* (pid, as_of): the entry, unless the process has forked or exec'ed since the collector looked. */
INLINE struct process *process_as_of(const struct raw_arguments *arguments)
{
    u32 pid = arguments->values[0];
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    return process && arguments->values[1] > process->born ? process : NULL;
}

/* (pid, as_of, layout) */
SEC("raw_tp")
int set_layout(struct raw_arguments *arguments)
{
    struct process *process = process_as_of(arguments);
    if (process) {
        *(volatile u32 *)&process->layout = arguments->values[2];
        *(volatile u64 *)&process->as_of = arguments->values[1];
    }
    return 0;
}

/* (pid, as_of) */
SEC("raw_tp")
int forget_process(struct raw_arguments *arguments)
{
    u32 pid = arguments->values[0];
    if (process_as_of(arguments))
        bpf_map_delete_elem(&processes, &pid);
    return 0;
}
