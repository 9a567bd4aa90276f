/* The event model of every garbage collector: see ebpfprof/capture/runtimes/gc/events.py. */
#pragma once

#include "probes/gc_sampler.h"
#include "probes/gc_values.h"

#define CLASS_NAME_BYTES 96
#define PAUSE_WITH_OWN_STACK 1000000
#define MOST_PAUSED_FOR_A_STACK 2000000
#define LEVELS_GAP 1000000

enum gc_scope {
    SHARED_SCOPE = 0x100
};
EXPORT(enum, gc_scope);

enum gc_trigger {
    ONE_TRIGGER = 1,
    KEEP_TRIGGER,
    THREAD_TRIGGER /* plus the generation */
};
EXPORT(enum, gc_trigger);

SETTING u64 class_module = 0;
SETTING u32 charged_profile = PROFILE_GC_PAUSE;

struct gc_event {
    u64 time;
    u32 pid;
    u32 tid;
    u64 runtime;
    u64 pause_start; /* absent unless a pause has ended at `time` */
    u64 pause_generation;
    u64 pause_stack;  /* 0 with a weight: Python draws a stack from the allocation samples */
    u64 pause_weight; /* the pause time that the stack stands for */
    u64 pause_skipped;
    u64 stack; /* 0 unless an allocation was sampled */
    u64 bytes;
    u64 objects;
    u64 skipped_bytes;
    u64 skipped_objects;
    u64 SENT_FIELDS;
    u64 own[5]; /* for a runtime that has a program of its own */
};
EXPORT(struct, gc_event);
RING(gc_events, 2 << 20);

struct pause {
    u64 epoch; /* 0 if there is none */
    u64 start;
    u64 scope;
    u64 generation;
    u64 trigger; /* a stack, or 0 */
    u64 trigger_kind;
};
MAP(shared_pauses, MAP_LRU_HASH, u32, struct pause, MAX_PROBED_PROCESSES, 0);

struct class_name {
    u64 words[CLASS_NAME_BYTES / 8];
    u64 runtime;
};
MAP(class_names, MAP_HASH, u64, struct class_name, 16384, NO_PREALLOC);

struct mutator {
    struct evaluation evaluation;
    struct gc_event event;
    struct pause pause;
    struct sampler pause_sampler;
    struct sampler allocation_sampler;
    u64 skipped_bytes;
    u64 skipped_objects;
    u64 last_sent;
    u64 leaf;  /* the frame of the sampled allocation's class, or 0 */
    s64 holds; /* what this hit does to the window's holds */
    u32 phase;
    bool wants_trigger;
    bool wants_pause_stack;
    bool wants_allocation_stack;
};
MAP(mutators, MAP_TASK_STORAGE, int, struct mutator, 0, NO_PREALLOC);

#define FIELD(name) (mutator->evaluation.fields.name)
#define HAS(name) (FIELD(name) != ABSENT)

INLINE struct pause *pause_of_scope(struct mutator *mutator, u64 scope)
{
    u32 pid = mutator->event.pid;
    return scope & SHARED_SCOPE ? lookup_or_insert(&shared_pauses, &pid) : &mutator->pause;
}

/* The start's time is taken last of all, so that our own work is not part of the pause. */
VERIFIED_ONCE int begin_pause(struct mutator *mutator)
{
    if (!mutator || !HAS(stop) || mutator->phase != PHASE_OPEN)
        return 0;
    struct pause *pause = pause_of_scope(mutator, FIELD(stop));
    if (!pause)
        return 0;
    if (pause->epoch != mutator->evaluation.epoch)
        mutator->holds++;
    else if (pause->scope != FIELD(stop))
        return 0;
    pause->epoch = mutator->evaluation.epoch;
    pause->scope = FIELD(stop);
    pause->generation = HAS(generation) ? FIELD(generation) : 0;
    pause->start = bpf_ktime_get_ns();
    return 0;
}

/* Returns whether a pause is under way. */
VERIFIED_ONCE int label_pause(struct mutator *mutator)
{
    if (!mutator)
        return false;
    u32 pid = mutator->event.pid;
    struct pause *pause = &mutator->pause;
    if (pause->epoch != mutator->evaluation.epoch)
        pause = bpf_map_lookup_elem(&shared_pauses, &pid);
    if (!pause || pause->epoch != mutator->evaluation.epoch)
        return false;
    if (HAS(generation) && FIELD(generation) > pause->generation)
        pause->generation = FIELD(generation);
    return true;
}

VERIFIED_ONCE int end_pause(struct mutator *mutator)
{
    if (!mutator)
        return 0;
    u64 scope = HAS(resume) ? FIELD(resume) : FIELD(cancel);
    struct pause *pause = scope == ABSENT ? NULL : pause_of_scope(mutator, scope);
    if (!pause || pause->epoch != mutator->evaluation.epoch || pause->scope != scope)
        return 0;
    pause->epoch = 0;
    mutator->holds--;
    struct gc_event *event = &mutator->event;
    if (!HAS(resume) || event->time <= pause->start)
        return 0;
    event->pause_start = pause->start;
    event->pause_generation = pause->generation;
    event->pause_stack = pause->trigger;
    event->pause_weight = event->time - pause->start;
    if (pause->trigger_kind >= THREAD_TRIGGER &&
        pause->trigger_kind != THREAD_TRIGGER + pause->generation)
        event->pause_stack = 0;
    else if (pause->trigger_kind != KEEP_TRIGGER)
        pause->trigger = 0;
    if (event->pause_stack || (HAS(deferred) && FIELD(deferred)))
        return 0;
    struct sampler *sampler = &mutator->pause_sampler;
    if (!unbudgeted && event->pause_weight < PAUSE_WITH_OWN_STACK)
        event->pause_weight = sample_weight(sampler, event->pause_weight, event->time,
                                            MOST_PAUSED_FOR_A_STACK, walk_gap);
    event->pause_skipped = sampler->skipped;
    sampler->skipped = 0;
    mutator->wants_pause_stack = event->pause_weight != 0;
    return 0;
}

VERIFIED_ONCE int name_class(struct mutator *mutator)
{
    if (!mutator || !HAS(class_name))
        return 0;
    struct class_name text = {.runtime = mutator->event.runtime}, *name = &text;
    u64 size = FIELD(class_length) < CLASS_NAME_BYTES ? FIELD(class_length) + 1 : CLASS_NAME_BYTES;
    OPAQUE(size);
    if (size > CLASS_NAME_BYTES || bpf_probe_read_user_str(name, size, FIELD(class_name)) < 2)
        return 0;
    u64 hash = 1;
#pragma unroll
    for (int i = 0; i < CLASS_NAME_BYTES / 8; i++)
        hash = mix(hash, name->words[i]);
    u64 address = mutator->event.runtime << 32 | hash >> 32;
    if (bpf_map_lookup_elem(&class_names, &address) ||
        !bpf_map_update_elem(&class_names, &address, name, UPDATE_ANY))
        mutator->leaf = class_module << FRAME_ADDRESS_BITS | address;
    return 0;
}

/* part / whole of an amount, rounded at random so that small ones add up. */
INLINE u64 share_of(u64 amount, u64 part, u64 whole)
{
    return part == whole ? amount : (amount * part + bpf_get_prandom_u32() % whole) / whole;
}

VERIFIED_ONCE int sample_allocation(struct mutator *mutator)
{
    if (!mutator)
        return 0;
    u64 bytes = HAS(bytes) ? FIELD(bytes) : 0, objects = HAS(objects) ? FIELD(objects) : 0;
    u64 whole = HAS(bytes) ? bytes : objects;
    /* No heap is that large: it is a counter that went back, or a request that will fail. */
    if (!whole || (bytes | objects) >> 47)
        return 0;
    u64 weight = whole < FIELD(limit) ? whole : FIELD(limit);
    struct sampler *sampler = &mutator->allocation_sampler;
    struct gc_event *event = &mutator->event;
    bool paced = HAS(walk_gap) && !unbudgeted;
    /* The thread's CPU time is up to a tick old. */
    u64 now = paced ? bpf_get_current_task_btf()->se.sum_exec_runtime : event->time;
    u64 gap = paced ? FIELD(walk_gap) : walk_gap;
    u64 sampled = weight ? sample_weight(sampler, weight, now, 1 << 30, gap) : 0;
    u64 skipped = whole - weight + sampler->skipped;
    sampler->skipped = 0;
    if (skipped) {
        mutator->skipped_bytes += HAS(bytes) ? skipped : 0;
        mutator->skipped_objects += share_of(objects, skipped, whole);
    }
    if (!sampled)
        return 0;
    event->bytes = HAS(bytes) ? sampled : 0;
    event->objects = share_of(objects, sampled, whole);
    mutator->wants_allocation_stack = true;
    return name_class(mutator);
}

VERIFIED_ONCE int interpret_fields(struct mutator *mutator)
{
    if (!mutator)
        return 0;
    struct gc_event *event = &mutator->event;
    event->pause_start = ABSENT;
    event->pause_stack = event->pause_weight = event->pause_skipped = 0;
    event->stack = event->bytes = event->objects = mutator->leaf = mutator->holds = 0;
    mutator->wants_pause_stack = mutator->wants_allocation_stack = false;
    mutator->wants_trigger = HAS(trigger);
    /* A pause that began in a window belongs to it, with all that happens in it. */
    if (label_pause(mutator) || mutator->phase == PHASE_OPEN)
        sample_allocation(mutator);
    else
        FIELD(started) = FIELD(collections) = FIELD(ended) = FIELD(owner) = FIELD(extra) =
            FIELD(counted_bytes) = ABSENT;
    return end_pause(mutator);
}

VERIFIED_ONCE int set_trigger(struct mutator *mutator, u64 stack)
{
    if (!mutator)
        return 0;
    struct pause *pause =
        pause_of_scope(mutator, FIELD(trigger) < THREAD_TRIGGER ? SHARED_SCOPE : 0);
    if (pause) {
        pause->trigger = stack;
        pause->trigger_kind = FIELD(trigger);
    }
    return 0;
}

VERIFIED_ONCE int send_gc_event(struct mutator *mutator)
{
    if (!mutator)
        return 0;
    struct gc_event *event = &mutator->event;
    u64 *sent = &event->started, *fields = &FIELD(started), present = 0;
#pragma unroll
    for (int i = 0; i < FIELD_COUNT - FIELD_INDEX(started); i++) {
        sent[i] = fields[i];
        present |= (fields[i] ^ ABSENT) * (i < FIELD_INDEX(heap_bytes) - FIELD_INDEX(started));
    }
    if (!present && !event->stack && event->pause_start == ABSENT) {
        u64 levels = (FIELD(total_bytes) ^ ABSENT) | (FIELD(total_objects) ^ ABSENT) |
                     mutator->skipped_bytes | mutator->skipped_objects;
        if (!HAS(heap_bytes) && !HAS(live_bytes) &&
            (!levels || event->time - mutator->last_sent < LEVELS_GAP))
            return 0;
    }
    event->skipped_bytes = mutator->skipped_bytes;
    event->skipped_objects = mutator->skipped_objects;
    if (bpf_ringbuf_output(&gc_events, event, sizeof(*event), wakeup_if_filling(&gc_events))) {
        mutator->skipped_bytes += event->bytes;
        mutator->skipped_objects += event->objects;
        return count_loss(event->pid, charged_profile, event->pause_weight + event->pause_skipped);
    }
    mutator->skipped_bytes = mutator->skipped_objects = 0;
    mutator->last_sent = event->time;
    return 0;
}

/* The thread's state, with the site's fields computed; NULL if there is no memory for it. */
INLINE struct mutator *evaluate_site(const struct hit *hit, struct cpu_registers *registers)
{
    struct mutator *mutator =
        bpf_task_storage_get(&mutators, hit->target.task, NULL, STORAGE_CREATE);
    if (!mutator) {
        count_loss(hit->target.pid, charged_profile, 0);
        return NULL;
    }
    struct evaluation *evaluation = &mutator->evaluation;
    bpf_probe_read_kernel(&evaluation->registers, sizeof(*registers), registers);
    bpf_probe_read_kernel(&evaluation->site, sizeof(*hit->site), hit->site);
    evaluation->epoch = mix(hit->target.born, hit->window_number) | 1;
    evaluate(evaluation);
    mutator->event.time = hit->target.time;
    mutator->event.pid = hit->target.pid;
    mutator->event.tid = hit->target.tid;
    mutator->event.runtime = TAG_AS(gc_tag, hit->tag).runtime;
    mutator->phase = hit->phase;
    return mutator;
}

/* Does what the site's events say. `mutator->event` then holds what was sent. */
INLINE struct mutator *observe(struct hit *hit, struct cpu_registers *registers)
{
    struct mutator *mutator = evaluate_site(hit, registers);
    if (!mutator)
        return NULL;
    interpret_fields(mutator);
    if (mutator->wants_allocation_stack)
        mutator->event.stack = probe_stack_under(hit, mutator->leaf);
    if (mutator->wants_trigger || mutator->wants_pause_stack) {
        u64 stack = probe_stack(hit);
        if (mutator->wants_pause_stack)
            mutator->event.pause_stack = stack;
        if (mutator->wants_trigger)
            set_trigger(mutator, stack);
    }
    send_gc_event(mutator);
    begin_pause(mutator);
    add_holds(hit, mutator->holds);
    return mutator;
}
