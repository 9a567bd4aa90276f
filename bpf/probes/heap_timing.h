/* What each thread did in each recent window: how often it was hit, and how much CPU time it had
 * to itself between the hits. ebpfprof/capture/collectors/heap/scaling.py scales its counts by
 * that.
 */
#pragma once

#include "include/allocated.h"
#include "probes/heap_clock.h"
#include "probes/heap_call.h"

#define TIMINGS 16384
#define THREAD_STRIDE 1031
/* How far the code of a fast path lies from its probes. */
#define REACH 256
#define COLD_NANOSECONDS 2000000

/* A moment of a thread's life. */
struct moment {
    u64 time;
    u64 cpu; /* less what these probes have taken */
    u64 sleeps;
};

struct thread_timing {
    u64 time; /* of the last hit, which tells for how long a survivor's free would have been seen */
    u32 window;
    u32 tid;
    struct moment first, last; /* while the window was open */
    s64 head_ns;               /* on a CPU before the first hit */
    u64 tail_ns;               /* CPU time up to the first hit after the window, if there was one */
    u64 tail_sleeps;           /* in that time */
    u64 gaps_ns;               /* CPU time between the programs: the traps', and the thread's own */
    u64 programs_ns;
    u64 stepped_ns; /* the price of the hits that were single-stepped */
    u64 bare_ns;    /* the gaps within malloc's fast path, which are little but a trap */
    u64 least_gap_ns;
    u32 least_bare_ns;
    u32 bare;
    u32 hits;
    u32 stepped;
    struct sample_counts thread_samples, process_samples;
};
MAP(heap_timings, MAP_ARRAY, u32, struct thread_timing, TIMINGS, MMAPABLE);

/* The scheduler's figures are not read atomically, so a difference is checked against the wall. */
INLINE u64 cpu_between(u64 earlier, u64 later, u64 wall)
{
    return (s64)(later - earlier) < 0 ? 0 : later - earlier < wall ? later - earlier : wall;
}

INLINE void add_bare_gap(struct thread_timing *seen, u64 gap)
{
    /* Twice the least is a slow path, or an interrupt. */
    if (!seen->bare || 2 * gap < seen->least_bare_ns) {
        seen->bare = seen->bare_ns = 0;
        seen->least_bare_ns = gap;
    }
    if (gap < 2 * (u64)seen->least_bare_ns) {
        seen->bare++;
        seen->bare_ns += gap;
    }
}

/* Tells the CPU sampler where the allocator is, and takes what it has counted. */
INLINE void exchange_with_sampler(struct thread_timing *seen, const struct heap_thread *thread)
{
    const struct stopwatch *watch = &thread->stopwatch;
    u32 pid = thread->pid;
    struct process_samples first = {thread->born, watch->pc - REACH, watch->pc + REACH};
    struct process_samples *process = bpf_map_lookup_elem(&process_samples, &pid);
    if (!process || process->born != first.born) {
        bpf_map_update_elem(&process_samples, &pid, &first, UPDATE_ANY);
        return;
    }
    process->cold_until = thread->time + COLD_NANOSECONDS;
    if (first.start < process->start)
        process->start = first.start;
    if (first.end > process->end)
        process->end = first.end;
    struct sample_counts *own =
        bpf_task_storage_get(&thread_samples, bpf_get_current_task_btf(), NULL, STORAGE_CREATE);
    seen->process_samples = process->counts;
    if (own)
        seen->thread_samples = *own;
}

/* Called last in each hit, with all of the stopwatch set but the end. */
VERIFIED_ONCE int note_timing(struct heap_thread *thread)
{
    if (!thread)
        return 0;
    struct stopwatch *watch = &thread->stopwatch;
    struct task_struct___clock *task = CURRENT_TASK;
    u32 index = (thread->tid * THREAD_STRIDE + thread->window) % TIMINGS;
    struct thread_timing *seen = array_entry(&heap_timings, index);
    if (!seen)
        return 0;
    u64 gap = cpu_between(watch->ended_cpu, watch->began_cpu, thread->time - watch->ended);
    bool known = seen->window == thread->window && seen->tid == thread->tid;
    watch->taken += watch->price;
    struct moment now = {thread->time, watch->began_cpu - watch->taken, task->nvcsw};
    if (!known && watch->phase == PHASE_OPEN) {
        *seen = (struct thread_timing){.window = thread->window, .tid = thread->tid, .first = now};
        seen->head_ns = time_on_cpu(task, thread->time);
    } else if (known && watch->phase == PHASE_OPEN) {
        if (gap && (!seen->least_gap_ns || gap < seen->least_gap_ns))
            seen->least_gap_ns = gap;
        seen->gaps_ns += gap;
        if (watch->bare && gap)
            add_bare_gap(seen, gap);
    } else if (known && !seen->tail_ns) {
        seen->tail_ns = gap | 1;
        seen->tail_sleeps = now.sleeps - seen->last.sleeps;
    }
    /* A few times in a window, by when its usual probes have all been hit. */
    if (watch->phase == PHASE_OPEN && watch->pc && !(seen->hits & (seen->hits - 1)))
        exchange_with_sampler(seen, thread);
    if (watch->phase == PHASE_OPEN || (known && watch->phase == PHASE_LINGER))
        seen->time = thread->time;

    watch->ended = bpf_ktime_get_ns();
    watch->ended_cpu = thread_cpu_time(task, watch->ended);
    u64 program = cpu_between(watch->began_cpu, watch->ended_cpu, watch->ended - thread->time);
    watch->taken += program;
    if (watch->phase == PHASE_OPEN) {
        seen->last = now;
        seen->last.time = watch->ended;
        seen->programs_ns += program;
        seen->hits++;
        bool stepped = thread->hit_tag & TAG_STEPPED;
        seen->stepped += stepped;
        seen->stepped_ns += stepped ? watch->price : 0;
    }
    return 0;
}
