/* How many of each thread's page faults have been recorded: what faults.bpf.c shares with the CPU
 * sampler. The kernel counts every fault anyway, so totals cost the target nothing. */
#pragma once

#include "include/output.h"

/* Fewer unrecorded faults than this, beyond two periods, are no reason to wake the collector. */
#define FEW_FAULTS 16

struct fault_control {
    u64 since;  /* all faults count of a thread that started later; 0 while the profile is off */
    u64 period; /* of the perf events */
    /* The most faults that one stack may stand for. At first it makes up for the last gap. */
    u64 weight;
    u64 first_weight;
    u64 first_until;
    /* What the events may still cost, in nanoseconds. The collector is woken when it is used up. */
    s64 fuse;
    u64 blown_at;
    u64 fault_price;  /* of one period of faults */
    u64 switch_price; /* of one period of context switches */
    u64 exit_price;   /* of a thread that has inherited the events */
    u64 opened_at;
    u64 exits; /* of the targets' threads */
    u64 deferral_spacing;
    u64 deferrals_until;
    u64 brief;     /* a process that ends younger than this is not told apart from others */
    u64 listening; /* the collector wants to be woken for a thread whose faults go unrecorded */
    u64 first_census;
    u64 last_census;
    u64 watch_all;
    u64 candidates; /* that the census has found */
};
GLOBAL(struct fault_control, fault_control);

struct thread_faults {
    u64 recorded; /* the thread and the census both move it on, atomically */
    u64 seen;     /* the kernel's count when the thread was last sampled */
    u64 seen_at;
    u64 deferred_with; /* the layout of its last walk, plus 1, if that was deferred */
    u64 spawned;       /* a thread or a process, since the last census */
    /* The rest is the census's own. */
    u64 counted;
    u64 marked;
    u64 marked_at;
    u64 watch_until;
    u64 watch_until_switches;
};
MAP(thread_faults, MAP_TASK_STORAGE, int, struct thread_faults, 0, NO_PREALLOC);

INLINE u64 fault_count(struct task_struct *task)
{
    return task->min_flt + task->maj_flt;
}

/* Of a thread that is older than the profile, only the last `known` faults and later ones count. */
INLINE struct thread_faults *faults_of_thread(struct task_struct *task, u64 known, u64 now)
{
    struct thread_faults *thread = bpf_task_storage_get(&thread_faults, task, NULL, STORAGE_CREATE);
    if (thread && !thread->seen_at) {
        u64 count = thread->seen = fault_count(task);
        if (task->start_time < fault_control.since && count > known)
            thread->recorded = thread->counted = count - known;
        thread->seen_at = now;
    }
    return thread;
}

/* Says whether any of the fuse was left. */
VERIFIED_ONCE int burn_fuse(s64 cost)
{
    if (fault_control.fuse <= 0)
        return false;
    s64 left = __sync_fetch_and_add(&fault_control.fuse, -cost);
    if (left > 0 && left <= cost) {
        fault_control.blown_at = bpf_ktime_get_ns();
        wake_collector();
    }
    return true;
}

/* For the hook on fork. A short thread has events only if it inherits them. */
INLINE void notice_spawn(void)
{
    struct thread_faults *thread =
        bpf_task_storage_get(&thread_faults, bpf_get_current_task_btf(), NULL, 0);
    if (thread)
        thread->spawned = true;
}

/* Takes up to `most` of the faults before `count` that are not yet recorded. */
INLINE u64 take_faults(struct thread_faults *thread, u64 count, u64 most)
{
    u64 recorded = thread->recorded;
    if (count <= recorded)
        return 0;
    u64 taken = count - recorded < most ? count - recorded : most;
    bool ours =
        __sync_val_compare_and_swap(&thread->recorded, recorded, recorded + taken) == recorded;
    return ours ? taken : 0;
}

/* For the hook on exit. Records the thread's remaining faults as skipped. */
INLINE void settle_faults(struct target target)
{
    __sync_fetch_and_add(&fault_control.exits, 1);
    struct task_struct *task = target.task;
    struct thread_faults *thread = bpf_task_storage_get(&thread_faults, task, NULL, 0);
    u64 started = task->start_time, left = fault_count(task);
    if (thread)
        left = take_faults(thread, left, -1);
    else if (started < fault_control.since)
        return;
    if (target.time - task->group_leader->start_time < fault_control.brief)
        target.pid = target.tid = 0;
    else if (started > fault_control.opened_at)
        burn_fuse(fault_control.exit_price);
    if (left)
        emit_event(&target, PROFILE_PAGE_FAULTS, STACK_SKIPPED, left);
}

/* For the CPU sampler. */
VERIFIED_ONCE int notice_faults(u64 now)
{
    if (!fault_control.since)
        return 0;
    struct task_struct *task = bpf_get_current_task_btf();
    struct thread_faults *thread = faults_of_thread(task, 0, now);
    if (!thread)
        return 0;
    thread->seen = fault_count(task);
    thread->seen_at = now;
    bool grown = now - task->start_time > fault_control.brief;
    if (fault_control.listening && grown &&
        thread->seen > thread->recorded + 2 * fault_control.period + FEW_FAULTS) {
        fault_control.listening = false;
        wake_collector();
    }
    return 0;
}
