/* The running thread's CPU time, to the nanosecond. The scheduler's own sum is up to a tick old. */
#pragma once

#include "include/kernel.h"

struct rq___clock {
    u64 clock;      /* the scheduler's, when it last looked */
    u64 clock_task; /* the same, without the time of interrupts and of the hypervisor */
} RELOCATED;

struct cfs_rq___clock {
    struct rq___clock *rq;
} RELOCATED;

struct task_struct___clock {
    struct {
        u64 exec_start; /* `clock_task` when the sum was last raised */
        u64 sum_exec_runtime;
        struct cfs_rq___clock *cfs_rq;
    } RELOCATED se;
    struct {
        u64 last_arrival;
    } RELOCATED sched_info;
    unsigned long nvcsw;
} RELOCATED;

/* BPF cannot read the scheduler's clock, so its lead over the monotonic one is measured. */
struct scheduler_lead {
    s64 nanoseconds;
    s64 candidate;
};
GLOBAL(struct scheduler_lead, scheduler_lead);

#define CURRENT_TASK ((struct task_struct___clock *)bpf_get_current_task_btf())

/* The caller has just asked for its own CPU time, which updates the clock. The result is too low
 * by the time since then. */
SEC("raw_tp")
int measure_scheduler_lead(struct raw_arguments *unused)
{
    struct task_struct___clock *task = CURRENT_TASK;
    if (KERNEL_HAS(task->se.cfs_rq))
        scheduler_lead.candidate = task->se.cfs_rq->rq->clock - bpf_ktime_get_ns();
    return 0;
}

/* Without group scheduling no run queue can be reached, and wall time has to do. */
INLINE u64 thread_cpu_time(struct task_struct___clock *task, u64 now)
{
    if (!KERNEL_HAS(task->se.cfs_rq))
        return now;
    struct rq___clock *queue = task->se.cfs_rq->rq;
    u64 summed = task->se.sum_exec_runtime + queue->clock_task - task->se.exec_start;
    return summed + now + scheduler_lead.nanoseconds - queue->clock;
}

/* For how long the thread has had its CPU. */
INLINE s64 time_on_cpu(struct task_struct___clock *task, u64 now)
{
    if (!KERNEL_HAS(task->se.cfs_rq) || !KERNEL_HAS(task->sched_info))
        return now;
    return now + scheduler_lead.nanoseconds - task->sched_info.last_arrival;
}
