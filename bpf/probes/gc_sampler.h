/* Decides which pauses and allocations get a stack, when a walk for each would cost too much.
 *
 * Weight accrues, and the event that takes it past a random mark stands for all of it. So the
 * weights add up to what was seen, and a stack's chance is in proportion to its weight. */
#pragma once

#include "include/kernel.h"

/* How long a thread should run between two walks, unless the runtime asks for more. */
SETTING u64 walk_gap = 2000000;
SETTING bool unbudgeted = false;

struct sampler {
    u64 interval; /* an event of this weight always gets a stack, and stands for itself alone */
    u64 accrued;
    u64 mark;
    u64 last_walk;
    u64 skipped; /* weight that no stack stands for, and that has yet to be sent */
};

/* The weight that this event's stack stands for, or 0 if it gets none. */
INLINE u64 sample_weight(struct sampler *sampler, u64 weight, u64 now, u64 longest_interval,
                         u64 wanted_gap)
{
    u64 gap = now - sampler->last_walk;
    /* When a burst is over, the weight that it left is skipped. Under a budget each window is a
     * burst. Without one, a thread that was preempted or stopped by the GC is in the same burst. */
    if (gap > (unbudgeted ? 1000000000 : 64 * wanted_gap)) {
        sampler->skipped += sampler->accrued;
        sampler->accrued = sampler->interval = sampler->mark = 0;
    }
    if (weight < sampler->interval) {
        sampler->accrued += weight;
        if (sampler->accrued < sampler->mark)
            return 0;
        weight = sampler->mark;
        sampler->accrued -= weight;
        sampler->mark = 0;
    }
    if (gap < wanted_gap)
        sampler->interval += sampler->interval / 4 + weight / 16 + 1;
    else
        sampler->interval -= sampler->interval / (gap > 4 * wanted_gap ? 2 : 8);
    if (sampler->interval > longest_interval)
        sampler->interval = longest_interval;
    if (!sampler->mark)
        sampler->mark = sampler->interval + bpf_get_prandom_u32() % (sampler->interval + 1) + 1;
    sampler->last_walk = now;
    return weight;
}
