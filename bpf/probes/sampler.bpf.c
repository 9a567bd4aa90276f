/* Takes the stacks of CPU samples and of page faults: see include/samples.h. */
#include "include/fault_counts.h"
#include "include/samples.h"
#include "unwind/running_thread.h"
#include "unwind/unwinder.h"

VERIFIED_ONCE int pay_for_fault_walk(struct walk *walk)
{
    struct thread_faults *thread =
        bpf_task_storage_get(&thread_faults, bpf_get_current_task_btf(), NULL, 0);
    if (!walk || !thread)
        return 0;
    u64 now = bpf_ktime_get_ns();
    thread->deferred_with = 0;
    if (awaits_table(&walk->stack)) {
        thread->deferred_with = walk->layout + 1;
        u64 until = fault_control.deferrals_until;
        fault_control.deferrals_until =
            (until > now ? until : now) + fault_control.deferral_spacing;
    }
    return burn_fuse(now - walk->stack.time);
}

SEC("perf_event")
int walk_sample_body(struct bpf_perf_event_data *context)
{
    struct sample *sample = array_entry(&samples, 0);
    if (!sample)
        return 0;
    u64 stack = capture_stack(&sample->walk, &sample->target, sample->kernel_bytes);
    emit_event(&sample->target, sample->profile, stack, sample->weight);
    if (sample->profile == PROFILE_PAGE_FAULTS)
        pay_for_fault_walk(&sample->walk);
    add_cost(sample->profile, bpf_ktime_get_ns() - sample->target.time);
    return 0;
}
