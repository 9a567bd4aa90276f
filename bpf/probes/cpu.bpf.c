/* The CPU sampler. A timer on each CPU runs it; it looks no further unless a target is running. */
#include "include/fault_counts.h"
#include "include/allocated.h"
#include "include/samples.h"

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
    notice_faults(target.time);
    return take_sample(sample, &target, PROFILE_CPU, sample->sample_period,
                       !in_user_mode(&sample->registers));
}
