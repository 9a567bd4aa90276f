/* Which sampled objects the Boehm collector found dead at their first collection. The structures
 * are those of include/private/gc_hdrs.h; ebpfprof/runtimes/boehm/x86_64.py checks their layout. */
#pragma once

#include "probes/gc_events.h"

#define MAX_YOUNG_OBJECTS 512
#define TOP_INDEX_SIZE 2048
#define BOTTOM_INDEX_SIZE 1024
#define BOTTOM_INDEX_KEY 0x2010
#define BOTTOM_INDEX_LINK 0x2018
#define MAX_HASH_CHAIN 8
#define LOG_BLOCK_SIZE 12
#define GRANULE_SIZE 16

struct young_object {
    u64 address;
    u64 stack;
    u64 bytes; /* that it stands for */
};

struct nursery {
    u64 born; /* of the process */
    u64 count;
    struct young_object objects[MAX_YOUNG_OBJECTS];
};
MAP(nurseries, MAP_HASH, u32, struct nursery, 256, NO_PREALLOC);

/* A thread's sampled allocation, until the allocator returns its address. */
struct pending_object {
    u64 stack;
    u64 bytes;
    u32 window;
};
MAP(pending_objects, MAP_TASK_STORAGE, int, struct pending_object, 0, NO_PREALLOC);

WALKING_PROBE(on_boehm_request, registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    struct mutator *mutator = observe(&hit, registers);
    struct pending_object *pending =
        bpf_task_storage_get(&pending_objects, hit.target.task, NULL, STORAGE_CREATE);
    if (mutator && pending)
        *pending =
            (struct pending_object){mutator->event.stack, mutator->event.bytes, hit.window_number};
    end_probe(&hit, charged_profile);
    return 0;
}

/* At the allocators' early exits, whose argument is the result. */
SEC("uprobe")
int on_boehm_object(struct cpu_registers *registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    struct pending_object *pending =
        bpf_task_storage_get(&pending_objects, hit.target.task, NULL, 0);
    if (!pending || !pending->stack || pending->window != hit.window_number)
        return 0;
    struct young_object object = {probe_argument(&hit, registers, 0), pending->stack,
                                  pending->bytes};
    pending->stack = 0;
    struct nursery *nursery = bpf_map_lookup_elem(&nurseries, &hit.target.pid);
    if (!nursery || nursery->born != hit.target.born) {
        if (!(nursery = reset_entry(&nurseries, &hit.target.pid)))
            return 0;
        nursery->born = hit.target.born;
    }
    if (!object.address)
        return 0;
    /* A reservoir: when it is full, every sample since the collection has the same chance. */
    u64 index = __sync_fetch_and_add(&nursery->count, 1);
    if (index >= MAX_YOUNG_OBJECTS)
        index = bpf_get_prandom_u32() % (index + 1);
    OPAQUE(index);
    if (index < MAX_YOUNG_OBJECTS)
        nursery->objects[index] = object;
    end_probe(&hit, charged_profile);
    return 0;
}

/* 1 or 0, or ABSENT. */
INLINE u64 mark_of(u64 address, u64 top_index, u64 marks)
{
    u64 block = address >> LOG_BLOCK_SIZE, key = block / BOTTOM_INDEX_SIZE;
    u64 bottom = load_or_absent(top_index + key % TOP_INDEX_SIZE * 8, 8);
    for (int i = 0; i < MAX_HASH_CHAIN; i++) {
        if (load_or_absent(bottom + BOTTOM_INDEX_KEY, 8) == key) {
            u64 header = load_or_absent(bottom + block % BOTTOM_INDEX_SIZE * 8, 8);
            return load_or_absent(header + marks + address % PAGE_SIZE / GRANULE_SIZE, 1);
        }
        bottom = load_or_absent(bottom + BOTTOM_INDEX_LINK, 8);
    }
    return ABSENT;
}

VERIFIED_ONCE int judge_object(struct mutator *mutator, u64 index)
{
    if (!mutator)
        return 1;
    u32 pid = mutator->event.pid;
    struct nursery *nursery = bpf_map_lookup_elem(&nurseries, &pid);
    if (!nursery || index >= MAX_YOUNG_OBJECTS || index >= nursery->count)
        return 1;
    struct young_object *object = &nursery->objects[index];
    u64 mark = mark_of(object->address, FIELD(owner), FIELD(extra));
    u64 sampled = nursery->count < MAX_YOUNG_OBJECTS ? MAX_YOUNG_OBJECTS : nursery->count;
    struct target target = {
        .time = mutator->event.time, .pid = mutator->event.pid, .tid = mutator->event.tid};
    if (mark != ABSENT)
        emit_event(&target, mark ? PROFILE_MANAGED_SURVIVED : PROFILE_MANAGED_DIED, object->stack,
                   object->bytes * sampled / MAX_YOUNG_OBJECTS);
    return 0;
}

CALLBACK long judge_next(u32 index, struct mutator **mutator)
{
    return is_over(judge_object(*mutator, index));
}

/* Between marking and sweeping. The site's note says where the marks are. */
SEC("uprobe")
int on_boehm_marked(struct cpu_registers *registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    struct nursery *nursery = bpf_map_lookup_elem(&nurseries, &hit.target.pid);
    if (!nursery || nursery->born != hit.target.born || !nursery->count)
        return 0;
    struct mutator *mutator = evaluate_site(&hit, registers);
    if (mutator)
        bpf_loop(MAX_YOUNG_OBJECTS, judge_next, &mutator, 0);
    bpf_map_delete_elem(&nurseries, &hit.target.pid);
    end_probe(&hit, charged_profile);
    return 0;
}
