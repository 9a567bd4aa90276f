/* Threads that are off the CPU: what scheduler.bpf.c and sweep.bpf.c share. */
#pragma once

#include "include/futex.h"
#include "include/output.h"

/* Which of a process's waits are recorded. */
enum watch {
    WATCH_NONE,
    WATCH_LOCKS,
    WATCH_ALL
};

/* The `enum watch` of all targets. With `system_wide`, `watched` has it for each PID instead. */
SETTING u32 watch_of_all = 0;
MAP(watched, MAP_HASH, u32, u32, 32768, NO_PREALLOC);

struct wait_times {
    u64 blocked;
    u64 queued;
    u64 locked; /* this time is also in the other two */
};

enum wait_kind {
    WAIT_ENDED,
    WAIT_KILLED,
    WAIT_ONGOING,
    WAIT_UNSAMPLED, /* the sum of a thread's short waits that have no stack */
    WAIT_UNSEEN,    /* the sum of its waits during a pause, from the kernel's counters */
};

struct wait {
    u64 began; /* before `start` if a part has been sent already */
    u64 start;
    u64 end;
    u64 stack;
    struct wait_times parts;
    u64 longest_queued;
    u32 pid;
    u32 tid;
    u32 wakeups;
    u32 preemptions;
    u16 one_in; /* how many waits like it this one was sampled from */
    u8 kind;
    u8 watch;
    bool for_exit;
    bool for_global_lock;
    u8 unused[2];
};
RING(waits, 2 << 20);

#define WAIT_SITES 64

struct waiter {
    /* The wait in progress. Whoever reports a part of it moves `since` on, atomically. */
    u64 since; /* 0 while the thread runs */
    u64 began;
    u64 runnable_at; /* 0 while it is blocked */
    u64 stack;       /* 0 if none was taken */
    u64 switches;    /* the kernel's count, which tells this wait from a later one */
    u64 too_long;    /* a longer wait is sent by itself, and takes no part in sampling */
    u32 pid;
    u32 tid;
    u16 one_in;
    u8 site;
    u8 watch;
    bool for_lock;
    bool for_exit;
    bool for_global_lock; /* an interpreter's */
    bool interpreted;     /* its interpreter was known when the stack was taken */
    bool provisional;     /* a table was missing then */
    u8 walks_put_off;

    /* Since the last sweep. */
    struct wait_times unsampled;
    u64 wakeups;
    u64 preemptions;
    u64 longest_queued;
    /* Decaying sums of waiting time. Their ratio estimates lock waits during a pause. */
    u64 recent;
    u64 recent_locked;

    /* The kernel's counters at the last sweep. */
    u64 swept_at;
    u64 run_time;
    u64 run_delay;
    u64 voluntary;
    u64 involuntary;

    /* By a hash of where the thread waits: how long that has lately taken, in units of 1024 ns. */
    u16 usual[WAIT_SITES];
};
/* By the task's address. Preallocated, since an allocation under the run queue's lock can deadlock
 * by waking kswapd. Task storage is of no use for the same reason. */
MAP(waiters, MAP_HASH, u64, struct waiter, 16384, 0);

struct wait_control {
    u64 share;      /* of a CPU's time that walks may take, in 65536ths */
    u64 any_number; /* only deferred walks are limited */
    u64 paused;     /* the scheduler's tracepoints have been detached since the last sweep */
    u64 thorough;   /* the sweep is to leave nothing for the next one */
    s64 walk_time;  /* that the sweep may still spend on stacks */
    u64 crowded;    /* times that `waiters` had no room */
    u64 sweeps;
};
GLOBAL(struct wait_control, wait_control);

INLINE u64 switch_count(struct task_struct *task)
{
    return task->nvcsw + task->nivcsw;
}

INLINE u32 watch_of(u32 pid)
{
    if (!system_wide) {
        struct process *process = bpf_map_lookup_elem(&processes, &pid);
        return process && process->born ? watch_of_all : 0;
    }
    u32 *watch = bpf_map_lookup_elem(&watched, &pid);
    return watch ? *watch : 0;
}

INLINE struct waiter *find_waiter(struct task_struct *task)
{
    u64 key = (u64)task;
    return bpf_map_lookup_elem(&waiters, &key);
}

INLINE void forget_waiter(struct task_struct *task)
{
    u64 key = (u64)task;
    bpf_map_delete_elem(&waiters, &key);
}

/* Nothing would remove the entry of a thread that has begun to exit. */
INLINE struct waiter *add_waiter(struct task_struct *task)
{
    u64 key = (u64)task;
    if (task->flags & PF_EXITING)
        return NULL;
    struct waiter *waiter = lookup_or_insert(&waiters, &key);
    if (!waiter)
        wait_control.crowded++;
    return waiter;
}

/* Whether a thread that is off the CPU with these registers waits for a lock. The kernel cannot
 * know, so this goes by the value that the thread expects in the futex. docs/waiting.md has the
 * cases. */
INLINE bool waits_for_lock(const struct cpu_registers *registers)
{
    if (registers->syscall_number != SYSCALL_FUTEX)
        return false;
    u64 address = SYSCALL_ARGUMENT_0(registers);
    u32 flags = SYSCALL_ARGUMENT_1(registers), expected = SYSCALL_ARGUMENT_2(registers);
    u32 operation = flags % FUTEX_PRIVATE;
    if (operation == FUTEX_LOCK_PI || operation == FUTEX_LOCK_PI2)
        return true;
    if (operation != FUTEX_WAIT && operation != FUTEX_WAIT_BITSET)
        return false;
    if (expected & FUTEX_WAITERS)
        return expected & FUTEX_OWNER && expected != -1;
    /* glibc's join expects a thread id, which in a container may be 2 or 3. */
    if (operation == FUTEX_WAIT_BITSET)
        return flags & FUTEX_PRIVATE && (expected == 2 || expected == 3);
    /* musl's condition variables also expect 2, in the middle of a node on the waiter's stack. */
    return expected == 2 && !(address % 8 && address - STACK_POINTER(registers) < 512);
}

/* Whether it waits for a child or a thread to exit. */
INLINE bool waits_for_exit(const struct cpu_registers *registers)
{
    u64 call = registers->syscall_number;
    return call == SYSCALL_WAIT4 || call == SYSCALL_WAITID ||
           (call == SYSCALL_FUTEX && (u8)SYSCALL_ARGUMENT_1(registers) == FUTEX_WAIT_BITSET &&
            SYSCALL_ARGUMENT_2(registers));
}

/* musl's join expects 2 too, in the other thread's control block, which points at itself. */
INLINE u64 joined_thread(const struct cpu_registers *registers)
{
    return SYSCALL_ARGUMENT_0(registers) - 56;
}

/* `self` is the word at `joined_thread`, if it `waits_for_lock`. */
INLINE void note_purpose(struct waiter *waiter, const struct cpu_registers *registers, u64 self,
                         bool for_global_lock)
{
    bool joins = self && self == joined_thread(registers);
    waiter->for_global_lock = for_global_lock;
    waiter->for_lock = for_global_lock || (!joins && waits_for_lock(registers));
    waiter->for_exit = joins || waits_for_exit(registers);
}

VERIFIED_ONCE int send_wait(struct wait *unsent)
{
    if (!unsent)
        return 0;
    struct wait *wait = bpf_ringbuf_reserve(&waits, sizeof(*wait), 0);
    if (wait) {
        *wait = *unsent;
        bpf_ringbuf_submit(wait, wakeup_if_filling(&waits));
        return 0;
    }
    if (unsent->watch == WATCH_ALL && unsent->parts.blocked)
        count_loss(unsent->pid, PROFILE_OFFCPU, unsent->parts.blocked);
    if (unsent->watch == WATCH_ALL && unsent->parts.queued)
        count_loss(unsent->pid, PROFILE_RUNQUEUE, unsent->parts.queued);
    if (unsent->parts.locked)
        count_loss(unsent->pid, PROFILE_LOCK_WAIT, unsent->parts.locked);
    return 0;
}

INLINE struct wait wait_of(const struct waiter *waiter, enum wait_kind kind, u64 start, u64 end)
{
    return (struct wait){
        .start = start,
        .end = end,
        .stack = STACK_SKIPPED,
        .pid = waiter->pid,
        .tid = waiter->tid,
        .one_in = 1,
        .kind = kind,
        .watch = waiter->watch,
    };
}

/* The part of the wait in progress from `start` to `end`. */
INLINE struct wait part_of_wait(struct waiter *waiter, enum wait_kind kind, u64 start, u64 end)
{
    struct wait wait = wait_of(waiter, kind, start, end);
    u64 runnable_at = waiter->runnable_at;
    u64 blocked_until = !runnable_at || runnable_at > end ? end : runnable_at;
    wait.began = waiter->began;
    wait.for_exit = waiter->for_exit;
    wait.for_global_lock = waiter->for_global_lock;
    wait.parts.blocked = blocked_until > start ? blocked_until - start : 0;
    wait.parts.queued = end - start - wait.parts.blocked;
    wait.parts.locked = waiter->for_lock ? end - start : 0;
    if (waiter->stack)
        wait.stack = waiter->stack;
    waiter->recent += end - start;
    waiter->recent_locked += wait.parts.locked;
    return wait;
}

/* Notes what the stack may lack, so that the sweep can take a better one. */
INLINE void note_stack_quality(struct waiter *waiter, const struct target *target, bool provisional)
{
    waiter->interpreted = target->layout & 1;
    waiter->provisional = provisional;
}

INLINE u64 take(u64 *sum)
{
    return __sync_lock_test_and_set(sum, 0);
}

VERIFIED_ONCE int send_unsampled(struct waiter *waiter, u64 now)
{
    if (!waiter || !(waiter->wakeups | waiter->preemptions | waiter->longest_queued |
                     waiter->unsampled.blocked | waiter->unsampled.queued))
        return 0;
    struct wait sum = wait_of(waiter, WAIT_UNSAMPLED, waiter->swept_at, now);
    sum.parts.blocked = take(&waiter->unsampled.blocked);
    sum.parts.queued = take(&waiter->unsampled.queued);
    sum.parts.locked = take(&waiter->unsampled.locked);
    sum.wakeups = take(&waiter->wakeups);
    sum.preemptions = take(&waiter->preemptions);
    sum.longest_queued = take(&waiter->longest_queued);
    return send_wait(&sum);
}

INLINE u64 run_delay(struct task_struct *task)
{
    return KERNEL_HAS(task->sched_info) ? task->sched_info.run_delay : 0;
}

INLINE void note_counters(struct waiter *waiter, struct task_struct *task, u64 now)
{
    waiter->swept_at = now;
    waiter->run_time = task->se.sum_exec_runtime;
    waiter->run_delay = run_delay(task);
    waiter->voluntary = task->nvcsw;
    waiter->involuntary = task->nivcsw;
}

/* For a thread that ran during a pause. Time that it neither ran nor queued counts as blocked. */
INLINE void send_unseen(struct waiter *waiter, struct task_struct *task, u64 now)
{
    struct wait sum = wait_of(waiter, WAIT_UNSEEN, waiter->swept_at, now);
    u64 length = now - waiter->swept_at, queued = run_delay(task) - waiter->run_delay;
    u64 ran = task->se.sum_exec_runtime - waiter->run_time;
    bool was_blocked = waiter->since && !waiter->runnable_at;
    u64 sleeps = task->nvcsw - waiter->voluntary + was_blocked;
    sum.wakeups = sleeps - (sleeps && task->__state);
    sum.preemptions = task->nivcsw - waiter->involuntary;
    sum.parts.queued = queued < length ? queued : length;
    sum.parts.blocked = sleeps && ran + queued < length ? length - ran - queued : 0;
    u64 locked_share = waiter->recent_locked * 1024 / (waiter->recent + 1);
    sum.parts.locked = (sum.parts.blocked + sum.parts.queued) * locked_share / 1024;
    send_wait(&sum);
}

EXPORT(struct, wait);
EXPORT(enum, wait_kind);
EXPORT(enum, watch);
