/* Page faults. Perf events on some threads, for some of the time, give the stacks. A census of the
 * threads and the core's hook on their exit record as skipped whatever else the kernel has counted.
 */
#include "include/fault_counts.h"
#include "include/samples.h"

#define SECOND 1000000000ULL
/* Faults wait at least this long for a stack to stand for them. Ticks come a little unevenly. */
#define STACK_TIMEOUT (SECOND * 9 / 10)
/* How long a thread is worth its events after a fault. */
#define WATCH_TIME (system_wide ? 2 * SECOND : 60 * SECOND)
#define WATCH_SWITCHES 4000
/* A deferred walk is finished in Python. After a burst of this many, they are rate-limited. */
#define DEFERRAL_BURST 16

struct candidate {
    u32 tid;
    u32 faults; /* since the last census */
};
MAP(fault_candidates, MAP_ARRAY, u32, struct candidate, 8192, MMAPABLE);

/* The faults that the stack of this one is to stand for; 0 if no stack is to be taken. */
VERIFIED_ONCE u64 weigh_fault(struct target *target)
{
    struct task_struct *task = bpf_get_current_task_btf();
    if (!target || task->flags & PF_EXITING)
        return 0;
    u64 now = target->time;
    struct thread_faults *thread = faults_of_thread(task, fault_control.period, now);
    if (!thread)
        return 0;
    thread->seen = fault_count(task);
    thread->seen_at = now;
    bool would_defer = !target->layout || thread->deferred_with == target->layout + 1;
    if (would_defer &&
        fault_control.deferrals_until > now + DEFERRAL_BURST * fault_control.deferral_spacing)
        return 0;
    return take_faults(thread, thread->seen,
                       now < fault_control.first_until ? fault_control.first_weight
                                                       : fault_control.weight);
}

SEC("perf_event")
int sample_fault(struct bpf_perf_event_data *sample)
{
    struct target target;
    if (!burn_fuse(fault_control.fault_price) || !find_target(&target))
        return 0;
    u64 weight = weigh_fault(&target);
    return weight ? take_sample(sample, &target, PROFILE_PAGE_FAULTS, weight, false) : 0;
}

/* The kernel switches a thread's events along with it, and that is most of what they cost. */
SEC("perf_event")
int count_switches(struct bpf_perf_event_data *sample)
{
    burn_fuse(fault_control.switch_price);
    return 0;
}

INLINE void propose(u32 tid, u64 faults)
{
    struct candidate *candidate = array_entry(&fault_candidates, fault_control.candidates);
    if (candidate) {
        *candidate = (struct candidate){tid, faults};
        fault_control.candidates++;
    }
}

/* Records the faults that no stack has covered in time, and lists the threads that should have
 * events. */
SEC("iter/task")
int take_census(struct bpf_iter__task *context)
{
    struct task_struct *task = context->task;
    if (!task || task->flags & PF_EXITING)
        return 0;
    struct target target = {.pid = process_id(task)};
    u64 now = target.time = bpf_ktime_get_ns();
    /* Any of them may turn out to be a target. */
    if (system_wide && fault_control.first_census && target.pid && task->mm)
        faults_of_thread(task, 0, now);
    struct process *process = bpf_map_lookup_elem(&processes, &target.pid);
    if (!process)
        return 0;
    target.tid = thread_id(task);
    if (!process->born) {
        propose(target.tid, 0);
        return 0;
    }
    /* Only a sample tells that a thread is in the cgroup of a system-wide run, or is not idle. */
    struct thread_faults *thread = system_wide ? bpf_task_storage_get(&thread_faults, task, NULL, 0)
                                               : faults_of_thread(task, 0, now);
    if (!thread)
        return 0;
    u64 count = system_wide ? thread->seen : fault_count(task);
    if (fault_control.last_census || now - thread->marked_at > STACK_TIMEOUT) {
        u64 skipped = take_faults(thread, fault_control.last_census ? count : thread->marked, -1);
        if (skipped)
            emit_event(&target, PROFILE_PAGE_FAULTS, STACK_SKIPPED, skipped);
        thread->marked = count;
        thread->marked_at = now;
    }

    u64 faults = count - thread->counted, switches = task->nvcsw + task->nivcsw;
    thread->counted = count;
    if (faults || thread->spawned) {
        thread->spawned = false;
        thread->watch_until = now + WATCH_TIME;
        thread->watch_until_switches = switches + WATCH_SWITCHES;
    }
    bool worth_it = now < thread->watch_until && switches < thread->watch_until_switches;
    bool grown = now - task->group_leader->start_time > fault_control.brief;
    if (fault_control.watch_all || (worth_it && grown))
        propose(target.tid, faults);
    return 0;
}
