/* What the heap's programs share with others about each thread. The core object holds the maps. */
#pragma once

#include "include/targets.h"

/* Bytes allocated while heap probes were armed, which the programs of --calls read. */
MAP(allocated_bytes, MAP_TASK_STORAGE, int, u64, 0, NO_PREALLOC);

/* CPU samples tell how often the allocator is called between windows. */
struct sample_counts {
    u32 inside, all;
};
MAP(thread_samples, MAP_TASK_STORAGE, int, struct sample_counts, 0, NO_PREALLOC);

struct process_samples {
    u64 born;
    u64 start, end; /* of the code around the allocator's probes that have been hit */
    u64 cold_until; /* a sample that comes due in a trap lands in the allocator afterwards */
    struct sample_counts counts;
};
MAP(process_samples, MAP_LRU_HASH, u32, struct process_samples, 1024, 0);

INLINE void count_allocator_sample(const struct target *target, u64 pc)
{
    u32 pid = target->pid;
    struct process_samples *process = bpf_map_lookup_elem(&process_samples, &pid);
    if (!process || target->time < process->cold_until)
        return;
    bool inside = pc >= process->start && pc < process->end;
    __sync_fetch_and_add(&process->counts.inside, inside);
    __sync_fetch_and_add(&process->counts.all, 1);
    struct sample_counts *thread = bpf_task_storage_get(&thread_samples, target->task, NULL, 0);
    if (thread) {
        thread->inside += inside;
        thread->all++;
    }
}
