/* Hands a perf event's sample to probes/sampler.bpf.c, which takes its stack and emits it. So the
 * kernel verifies one unwinder for all perf events. */
#pragma once

#include "unwind/running_thread.h"

struct sample {
    struct target target;
    u64 weight;
    u32 profile;
    s32 kernel_bytes; /* as for `capture_stack` */
    struct walk walk;
};
/* The kernel runs no perf event program inside another, so one for each CPU is enough. */
MAP(samples, MAP_PERCPU_ARRAY, u32, struct sample, 1, 0);
BODY_SLOT(walk_sample);

/* Ends the program. The stack starts with the kernel's frames if `in_kernel`. */
INLINE int take_sample(struct bpf_perf_event_data *context, const struct target *target,
                       enum profile profile, u64 weight, bool in_kernel)
{
    struct sample *sample = array_entry(&samples, 0);
    if (sample) {
        sample->target = *target;
        sample->weight = weight;
        sample->profile = profile;
        sample->kernel_bytes =
            in_kernel ? bpf_get_stack(context, sample->walk.stack.frames, MAX_KERNEL_BYTES, 0) : 0;
        bpf_tail_call(context, &walk_sample_slot, 0);
    }
    return count_loss(target->pid, profile, weight);
}
