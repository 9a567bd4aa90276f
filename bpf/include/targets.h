/* Which processes are profiled. Every program starts with `find_target`. */
#pragma once

#include "include/kernel.h"

struct process {
    u64 born;  /* its latest fork or exec; 0 for a command that has yet to exec */
    u64 as_of; /* `layout` describes the process at this time, so it holds if later than `born` */
    u32 layout;
    /* The low halves of the ids of its cgroup2 and of its cgroup of the pids controller, when it
     * was last sampled, if `system_wide`. */
    u32 cgroups[2];
    u32 peak_at_exec; /* in pages. The kernel keeps a peak of RSS through an exec. */
    u64 copies;       /* its forks since `born`, but for those that share its memory */
};

/* By PID in the profiler's namespace. */
MAP(processes, MAP_HASH, u32, struct process, 65536, NO_PREALLOC);

struct own_namespace {
    void *namespace;
    u64 level;
};
GLOBAL(struct own_namespace, own_namespace);

/* Spares the common case, a profiler on the host, every translation of ids. */
SETTING bool in_pid_namespace = false;

/* Every process of the PID namespace is a target; with `in_cgroup`, while it is in that subtree. */
SETTING bool system_wide = false;
SETTING bool in_cgroup = false;
MAP(profiled_cgroup, MAP_CGROUP_ARRAY, u32, u32, 1, 0);

INLINE struct upid upid_at_level(struct pid *pid, u64 level)
{
    struct upid upid = {};
    if (level <= KERNEL_READ(pid->level))
        bpf_probe_read_kernel(&upid, sizeof(upid), (char *)pid->numbers + level * sizeof(upid));
    return upid;
}

/* The task's id in the profiler's namespace, or 0 if it has none there. */
INLINE u32 thread_id(struct task_struct *task)
{
    if (!in_pid_namespace)
        return KERNEL_READ(task->pid);
    struct upid upid = upid_at_level(KERNEL_READ(task->thread_pid), own_namespace.level);
    return upid.ns == own_namespace.namespace ? upid.nr : 0;
}

INLINE u32 process_id(struct task_struct *task)
{
    if (!in_pid_namespace)
        return KERNEL_READ(task->tgid);
    return thread_id(KERNEL_READ(task->group_leader));
}

INLINE u32 current_layout(const struct process *process)
{
    return process->as_of > process->born ? process->layout : 0;
}

/* Under cgroup v1, systemd and the container runtimes all give this controller their tree. */
INLINE u32 current_pids_cgroup(void)
{
    if (!KERNEL_ENUM_HAS(enum cgroup_subsys_id, pids_cgrp_id))
        return 0;
    u64 controller = KERNEL_ENUM(enum cgroup_subsys_id, pids_cgrp_id);
    return bpf_get_current_task_btf()->cgroups->subsys[controller]->cgroup->kn->id;
}

/* Whether the running thread is a target of a system-wide run. Its process gets an entry only
 * now, without a layout, so its first sample is deferred and the collector hears of it. */
VERIFIED_ONCE int admit(u32 pid)
{
    if (!pid || (in_cgroup && bpf_current_task_under_cgroup(&profiled_cgroup, 0) != 1))
        return false;
    u32 unified = bpf_get_current_cgroup_id(), pids = current_pids_cgroup();
    struct process *known = bpf_map_lookup_elem(&processes, &pid);
    if (known) {
        if (known->cgroups[0] != unified || known->cgroups[1] != pids) {
            known->cgroups[0] = unified;
            known->cgroups[1] = pids;
        }
        return true;
    }
    struct process first = {.born = bpf_ktime_get_ns(), .cgroups = {unified, pids}};
    bpf_map_update_elem(&processes, &pid, &first, UPDATE_NOEXIST);
    return true;
}

/* The running thread, if it is profiled. */
struct target {
    struct task_struct *task;
    u64 time;
    u64 born;
    u32 pid;
    u32 tid;
    u32 layout;
};

INLINE bool find_target(struct target *target)
{
    struct task_struct *task = bpf_get_current_task_btf();
    u32 pid = in_pid_namespace ? process_id(task) : task->tgid;
    if (system_wide && !admit(pid))
        return false;
    struct process *process = bpf_map_lookup_elem(&processes, &pid);
    if (!process || !process->born)
        return false;
    target->task = task;
    target->time = bpf_ktime_get_ns();
    target->born = process->born;
    target->pid = pid;
    target->tid = in_pid_namespace ? thread_id(task) : task->pid;
    target->layout = current_layout(process);
    return true;
}
