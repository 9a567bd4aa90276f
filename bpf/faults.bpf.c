/* Page faults. A sample weighs the faults that the kernel has counted for its thread since the
 * last one, so totals are the kernel's own however few stacks are taken. */
#include "unwinder.h"

/* Debt, in nanoseconds, that a CPU may run up before it leaves faults out. */
#define FREE_DEBT 2000000
#define DEBT_PER_FAULT 8000
#define LONGEST_INTERVAL 4096
/* A deferred walk is finished in Python. */
#define DEFERRAL_COST 200000
/* Faults from before so long a silence are not blamed on what follows it. A shorter one would leave
 * most faults of a service that works to a timer in [skipped]. */
#define PAUSE 500000000

struct task_struct___faults {
    unsigned long min_flt;
    unsigned long maj_flt;
    u64 start_time;
} RELOCATED;

struct fault_settings {
    u64 since;      /* faults of a thread that started after this all count */
    u64 share;      /* of the time that walks may take, in 65536ths */
    u64 period;     /* of the perf events */
    u64 any_number; /* only deferred walks are limited */
};
MAP(fault_settings, MAP_ARRAY, u32, struct fault_settings, 1, MMAPABLE);

struct thread_faults {
    u64 accounted;
    u64 sampled_at;
    u64 interval;
};
MAP(thread_faults, MAP_TASK_STORAGE, int, struct thread_faults, 0, NO_PREALLOC);

struct fault_cpu {
    u64 debt;
    u64 paid_at;
    u64 entries; /* for a target */
};
MAP(fault_cpus, MAP_PERCPU_ARRAY, u32, struct fault_cpu, 1, 0);
/* The kernel runs no perf event program inside another. */
MAP(fault_walk, MAP_PERCPU_ARRAY, u32, struct walk, 1, 0);

INLINE u64 fault_count(struct task_struct *task)
{
    struct task_struct___faults *counters = (void *)task;
    return counters->min_flt + counters->maj_flt;
}

INLINE struct thread_faults *thread_account(struct task_struct *task,
                                            const struct fault_settings *settings)
{
    struct thread_faults *thread = bpf_task_storage_get(&thread_faults, task, NULL, STORAGE_CREATE);
    if (thread && !thread->interval) {
        u64 count = fault_count(task);
        bool older = ((struct task_struct___faults *)task)->start_time < settings->since;
        thread->accounted = older && count > settings->period ? count - settings->period : 0;
        thread->interval = 1;
    }
    return thread;
}

INLINE u64 next_interval(const struct fault_cpu *cpu)
{
    u64 mean = cpu->debt > FREE_DEBT ? (cpu->debt - FREE_DEBT) / DEBT_PER_FAULT : 0;
    /* Random, or a loop with a fixed number of faults would always be seen at the same one. */
    return 1 + bpf_get_prandom_u32() % (2 * mean + 1);
}

/* The faults that the stack of this one is to stand for; 0 if no stack is to be taken. */
VERIFIED_ONCE u64 weigh_fault(struct target *target)
{
    struct fault_settings *settings = array_entry(&fault_settings, 0);
    struct fault_cpu *cpu = array_entry(&fault_cpus, 0);
    struct task_struct *task = bpf_get_current_task_btf();
    struct thread_faults *thread = settings ? thread_account(task, settings) : NULL;
    if (!target || !cpu || !thread)
        return 0;
    cpu->entries++;
    u64 count = fault_count(task), pending = count - thread->accounted;
    bool paused = target->time - thread->sampled_at > PAUSE;
    if (pending < thread->interval && !paused)
        return 0;

    u64 paid = (target->time - cpu->paid_at) / 256 * settings->share / 256;
    cpu->debt = cpu->debt > paid ? cpu->debt - paid : 0;
    cpu->paid_at = target->time;
    /* Beyond this lie faults that raise no event, such as those of MAP_POPULATE. */
    u64 most = thread->interval + 8 * (settings->period - 1);
    bool due = pending >= thread->interval;
    bool newcomer = !thread->sampled_at && cpu->debt > FREE_DEBT;
    thread->interval = next_interval(cpu);
    thread->sampled_at = target->time;
    if (newcomer)
        return 0;
    thread->accounted = count;
    u64 weight = due ? most : settings->period;
    if (weight >= pending)
        return pending;
    emit_event(target, PROFILE_PAGE_FAULTS, STACK_SKIPPED, pending - weight);
    return weight;
}

SEC("perf_event")
int sample_fault(struct bpf_perf_event_data *sample)
{
    struct target target;
    if (!find_target(&target))
        return 0;
    u64 weight = weigh_fault(&target);
    struct walk *walk = weight ? array_entry(&fault_walk, 0) : NULL;
    if (!walk)
        return 0;
    emit_event(&target, PROFILE_PAGE_FAULTS, capture_stack(walk, &target, NULL), weight);
    charge(&target, PROFILE_PAGE_FAULTS);

    struct fault_settings *settings = array_entry(&fault_settings, 0);
    struct fault_cpu *cpu = array_entry(&fault_cpus, 0);
    if (!settings || !cpu || cpu->debt > FREE_DEBT + LONGEST_INTERVAL * DEBT_PER_FAULT)
        return 0;
    if (walk->stack.ending == ENDING_TABLE_NOT_READY ||
        walk->stack.ending == ENDING_UNKNOWN_MAPPING)
        cpu->debt += DEFERRAL_COST;
    else if (!settings->any_number)
        cpu->debt += bpf_ktime_get_ns() - target.time;
    return 0;
}

/* What a thread has left after its last sample. */
SEC("raw_tp/sched_process_exit")
int settle_faults(struct raw_arguments *arguments)
{
    struct target target;
    if (!find_target(&target))
        return 0;
    struct thread_faults *thread = bpf_task_storage_get(&thread_faults, target.task, NULL, 0);
    struct fault_settings *settings = array_entry(&fault_settings, 0);
    if (!settings ||
        (!thread && ((struct task_struct___faults *)target.task)->start_time < settings->since))
        return 0;
    u64 left = fault_count(target.task) - (thread ? thread->accounted : 0);
    if (thread)
        thread->accounted += left;
    if (left)
        emit_event(&target, PROFILE_PAGE_FAULTS, STACK_SKIPPED, left);
    return 0;
}
