/* The CPU sampler. A timer on each CPU runs it; it looks no further unless a target is running. */
#include "include/fault_counts.h"
#include "include/allocated.h"
#include "unwind/running_thread.h"
#include "unwind/unwinder.h"

/* Samples run in an interrupt and do not nest, so one walk for each CPU is enough. */
MAP(sample_walk, MAP_PERCPU_ARRAY, u32, struct walk, 1, 0);

/* The collector reads these processes' CPU clocks. The others' time is that of their samples. */
MAP(clocked_processes, MAP_HASH, u32, u32, 4096, NO_PREALLOC);
MAP(unclocked_time, MAP_PERCPU_ARRAY, u32, u64, 1, 0);

SEC("perf_event")
int sample_cpu(struct bpf_perf_event_data *sample)
{
    struct target target;
    if (!find_target(&target))
        return 0;
    u64 *unclocked = array_entry(&unclocked_time, 0);
    if (unclocked && !bpf_map_lookup_elem(&clocked_processes, &target.pid))
        *unclocked += sample->sample_period;
    count_allocator_sample(&target, PROGRAM_COUNTER(&sample->registers));
    struct walk *walk = array_entry(&sample_walk, 0);
    if (!walk)
        return 0;
    long kernel_bytes = 0;
    if (!in_user_mode(&sample->registers))
        kernel_bytes = bpf_get_stack(sample, walk->stack.frames, MAX_KERNEL_BYTES, 0);
    u64 stack = capture_stack(walk, &target, kernel_bytes);
    emit_event(&target, PROFILE_CPU, stack, sample->sample_period);
    notice_faults(target.time);
    charge(&target, PROFILE_CPU);
    return 0;
}
