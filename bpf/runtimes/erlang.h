/* The BEAM collects each Erlang process by itself, and each has a stack of its own, which is read
 * here with no help from the VM. The points are in ebpfprof/runtimes/erlang/gc.py. */
#pragma once

#include "runtimes/erlang/names.h"
#include "probes/gc_events.h"

#define MAX_BEAM_FRAMES 128
#define MAX_BEAM_STACK_WORDS 1024
#define BEAM_PROCESS_BYTES 0x300

/* From erts/emulator/beam/erl_process.h and register.h. */
#define F_FORCE_GC 0x400
#define F_GC_DISABLED_OR_DELAYED 0x2800
#define F_ABANDONED_HEAP_USE 0x1000
#define F_DIRTY_GC 0x180000
#define PSFLG_EXITING 0x800
#define REGISTERED_PROCESS 0x10
#define REGISTERED_NAME 0x20
/* The JIT code keeps a few words free between heap and stack. */
#define HEAP_RESERVE 16

enum beam_moment {
    BEAM_COLLECTION_BEGINS,
    BEAM_COLLECTION_ENDS,
    BEAM_HEAP_IS_DROPPED, /* at exit or hibernation */
};
EXPORT(enum, beam_moment);

/* What `own` of struct gc_event holds, beside the pid in `owner` and the words in `extra`. */
enum beam_own_word {
    OWN_PROCESS_NAME,
    OWN_FUNCTION,
    OWN_BINARY_WORDS,
    OWN_HEAP_WORDS,
    OWN_HEAP_WAS_FULL,
};
EXPORT(enum, beam_own_word);

struct beam_vm {
    u64 born;
    u64 words; /* allocated since we began to look */
    u64 epoch;
    u64 dirty_reclaimed;
};
MAP(beam_vms, MAP_LRU_HASH, u32, struct beam_vm, 1024, 0);

struct beam_scheduler {
    struct beam_code code;
    u8 copy[BEAM_PROCESS_BYTES]; /* of the process */
    struct memory_key binaries_key;
    /* The collection that is under way */
    u64 process;
    u64 words;
    u64 binary_words;
    bool heap_was_full;
    bool between_calls; /* the running function is not on the stack */
    /* The walk */
    u64 cursor, stack_start, stack_end, last_name;
    u64 names[MAX_BEAM_FRAMES];
    u64 depth;
    u64 wanted_depth;
    /* For what happens between windows */
    u64 epoch, reclaimed, collections, first_collections, dropped_words;
};
MAP(beam_schedulers, MAP_TASK_STORAGE, int, struct beam_scheduler, 0, NO_PREALLOC);

INLINE u64 process_field(const struct beam_scheduler *scheduler, u64 offset)
{
    OPAQUE(offset);
    return offset <= BEAM_PROCESS_BYTES - 8 ? *(u64 *)(scheduler->copy + offset) : 0;
}
#define PROCESS(field) process_field(scheduler, scheduler->code.layout.field)
#define ERLANG_PID process_field(scheduler, 0)

/* All that is above the last collection's survivors. A collection that has to wait leaves the heap
 * behind and goes on in a fragment, and since OTP 27 keeps the old mark at the fragment's end. */
VERIFIED_ONCE u64 new_words(struct beam_scheduler *scheduler)
{
    if (!scheduler)
        return 0;
    u64 left = PROCESS(abandoned_heap), mark = PROCESS(high_water), top = PROCESS(htop);
    if (left) {
        u64 size = PROCESS(heap_sz) * 8;
        if (mark - left > size)
            mark = word_at(PROCESS(hend));
        if (PROCESS(flags) & F_ABANDONED_HEAP_USE)
            size = word_at(left + size - 8) * 8;
        top += left + size - PROCESS(heap);
    }
    u64 words = (top - mark) / 8 + PROCESS(mbuf_sz);
    return words >> 40 ? 0 : words;
}

/* What the process has come to hold in off-heap binaries since its last collection. */
VERIFIED_ONCE u64 new_binary_words(struct beam_scheduler *scheduler)
{
    if (!scheduler)
        return 0;
    u64 now = PROCESS(binaries);
    if (!now || PROCESS(high_water) == PROCESS(heap))
        return now;
    struct memory_key key = scheduler->binaries_key;
    u64 *before = bpf_map_lookup_elem(&gc_memory, &key);
    return before && *before < now ? now - *before : 0;
}

/* Returns whether the walk is over. A recursion is one frame. */
VERIFIED_ONCE int scan_beam_stack(struct beam_scheduler *scheduler)
{
    if (!scheduler || scheduler->cursor >= scheduler->stack_end ||
        scheduler->depth >= scheduler->wanted_depth)
        return true;
    u64 word = word_at(scheduler->cursor);
    scheduler->cursor += 8;
    /* Terms have a tag. What has none is a return address, or a pointer to the next frame. */
    if (!word || word % 4 || (scheduler->stack_start <= word && word <= scheduler->stack_end))
        return false;
    u64 name = beam_name_at(&scheduler->code, word);
    if (name && name != scheduler->last_name)
        scheduler->names[scheduler->depth++ % MAX_BEAM_FRAMES] = scheduler->last_name = name;
    return false;
}

CALLBACK long scan_beam_word(u32 index, struct beam_scheduler **scheduler)
{
    return is_over(scan_beam_stack(*scheduler));
}

VERIFIED_ONCE int walk_beam_stack(struct beam_scheduler *scheduler, u64 wanted_depth)
{
    if (!scheduler)
        return 0;
    u64 running =
        scheduler->between_calls ? beam_name_at(&scheduler->code, PROCESS(instruction)) : 0;
    scheduler->names[0] = scheduler->last_name = running;
    scheduler->depth = running != 0;
    scheduler->wanted_depth = wanted_depth;
    scheduler->cursor = scheduler->stack_start = PROCESS(stop);
    scheduler->stack_end = PROCESS(hend);
    bpf_loop(MAX_BEAM_STACK_WORDS, scan_beam_word, &scheduler, 0);
    return 0;
}

VERIFIED_ONCE int push_beam_frame(struct beam_scheduler *scheduler, struct walk *walk, u64 index)
{
    if (!scheduler || !walk || index >= scheduler->depth)
        return false;
    u64 module = scheduler->code.layout.frame_module << FRAME_ADDRESS_BITS;
    return push_frame(walk, module | scheduler->names[index % MAX_BEAM_FRAMES]);
}

INLINE u64 send_beam_stack(struct beam_scheduler *scheduler, const struct target *target)
{
    struct walk *walk = scheduler->depth ? claim_walk() : NULL;
    if (!walk)
        return scheduler->depth ? STACK_LOST : STACK_SKIPPED;
    begin_stack(walk, target);
    walk->stack.ending =
        scheduler->cursor < scheduler->stack_end ? UNWIND_TOO_DEEP : UNWIND_COMPLETE;
    for (u64 i = 0; i < MAX_BEAM_FRAMES && push_beam_frame(scheduler, walk, i); i++) {
    }
    u64 key = send_stack(walk);
    release_walk(walk);
    return key;
}

/* Its registered name, or else the function that it was spawned in. */
VERIFIED_ONCE u64 beam_process_name(struct beam_scheduler *scheduler)
{
    if (!scheduler)
        return 0;
    u64 entry = PROCESS(registration), call = scheduler->code.layout.initial_call;
    if (entry && word_at(entry + REGISTERED_PROCESS) == scheduler->process) {
        u64 name = word_at(entry + REGISTERED_NAME);
        return beam_name_of(&scheduler->code, name, name, NO_ARITY);
    }
    return beam_name_of(&scheduler->code, process_field(scheduler, call),
                        process_field(scheduler, call + 8),
                        (u8)process_field(scheduler, call + 16));
}

/* The VM counts no allocation, but each scheduler counts its collections and what they reclaim.
 * That tells how much was allocated between two windows. Heaps that are dropped uncollected are
 * taken to keep step with the collections. */
VERIFIED_ONCE int count_beam_words(struct beam_scheduler *scheduler, struct mutator *mutator)
{
    if (!scheduler || !mutator)
        return 0;
    const struct beam_layout *layout = &scheduler->code.layout;
    u32 pid = mutator->event.pid;
    struct beam_vm *vm = bpf_map_lookup_elem(&beam_vms, &pid);
    if (!vm || vm->born != scheduler->code.born) {
        struct beam_vm fresh = {.born = scheduler->code.born};
        bpf_map_update_elem(&beam_vms, &pid, &fresh, vm ? UPDATE_ANY : UPDATE_NOEXIST);
        if (!(vm = bpf_map_lookup_elem(&beam_vms, &pid)))
            return 0;
    }
    u64 epoch = mutator->evaluation.epoch, missed = 0;
    u64 dirty = word_at(scheduler->code.bias + layout->dirty_counters);
    u64 before = __sync_lock_test_and_set(&vm->dirty_reclaimed, dirty);
    u64 last_epoch = __sync_lock_test_and_set(&vm->epoch, epoch);
    if (last_epoch && last_epoch != epoch && dirty > before)
        missed = dirty - before;

    u64 counters = PROCESS(scheduler) + layout->scheduler_counters;
    u64 reclaimed = word_at(counters), collections = word_at(counters + 8);
    if (collections && scheduler->epoch != epoch) {
        u64 seen = scheduler->collections - scheduler->first_collections;
        if (scheduler->epoch && collections > scheduler->collections) {
            missed += reclaimed - scheduler->reclaimed;
            if (seen)
                missed += scheduler->dropped_words / seen * (collections - scheduler->collections);
        }
        scheduler->epoch = epoch;
        scheduler->first_collections = collections;
        scheduler->dropped_words = 0;
    }
    if (collections) {
        scheduler->reclaimed = reclaimed;
        scheduler->collections = collections;
    }
    u64 words = scheduler->words + (missed >> 40 ? 0 : missed);
    FIELD(total_bytes) = (__sync_fetch_and_add(&vm->words, words) + words) * 8;
    return 0;
}

VERIFIED_ONCE int measure_beam_heap(struct beam_scheduler *scheduler, u64 needed, u64 roots)
{
    if (!scheduler)
        return 0;
    scheduler->words = new_words(scheduler);
    scheduler->binary_words = new_binary_words(scheduler);
    u64 room = (PROCESS(stop) - PROCESS(htop)) / 8;
    scheduler->heap_was_full =
        PROCESS(abandoned_heap) || room < needed + PROCESS(mbuf_sz) + HEAP_RESERVE;
    /* A process that is not running has its arguments saved in itself. */
    scheduler->between_calls =
        roots - scheduler->process < BEAM_PROCESS_BYTES || PROCESS(flags) & F_DIRTY_GC;
    return 0;
}

/* Returns false if the VM has put the collection off. */
VERIFIED_ONCE int end_beam_collection(struct beam_scheduler *scheduler, struct mutator *mutator)
{
    if (!scheduler || !mutator)
        return false;
    if (PROCESS(flags) & (F_FORCE_GC | F_GC_DISABLED_OR_DELAYED | F_DIRTY_GC) ||
        PROCESS(state) & PSFLG_EXITING) {
        FIELD(cancel) = 0;
        return false;
    }
    FIELD(resume) = 0;
    FIELD(generation) = FIELD(started) = !(u16)PROCESS(gen_gcs);
    FIELD(collections) = 1;
    /* One that was asked for says nothing about who allocated. */
    if (!scheduler->heap_was_full)
        FIELD(limit) = 0;
    u64 held = PROCESS(binaries);
    struct memory_key key = scheduler->binaries_key;
    u64 *kept = bpf_map_lookup_elem(&gc_memory, &key);
    if (kept)
        *kept = held;
    else
        bpf_map_update_elem(&gc_memory, &key, &held, UPDATE_ANY);
    return true;
}

/* As it is printed. Since OTP 26 the low bits are a slot in the process table, where successive
 * processes lie a cache line apart: see erts/emulator/beam/erl_ptab.h. */
INLINE u64 process_number(const struct beam_scheduler *scheduler)
{
    const struct beam_code *code = &scheduler->code;
    if (!code->layout.process_limit)
        return (u32)ERLANG_PID >> 4;
    u64 limit = (u32)word_at(code->bias + code->layout.process_limit);
    u64 number = ERLANG_PID >> 4, slot = number & (limit - 1);
    return number - slot + slot / 8 + slot % 8 * (limit / 8);
}

VERIFIED_ONCE int describe_beam_process(struct beam_scheduler *scheduler, struct mutator *mutator)
{
    if (!scheduler || !mutator)
        return 0;
    FIELD(owner) = process_number(scheduler);
    FIELD(extra) = scheduler->words;
    FIELD(bytes) = scheduler->words * 8;
    u64 *own = mutator->event.own;
    own[OWN_PROCESS_NAME] = beam_process_name(scheduler);
    own[OWN_BINARY_WORDS] = scheduler->binary_words;
    own[OWN_HEAP_WORDS] = PROCESS(heap_sz) + (PROCESS(old_hend) - PROCESS(old_heap)) / 8;
    find_beam_modules(&scheduler->code, mutator->event.time);
    return count_beam_words(scheduler, mutator);
}

/* The site's note has the moment and the number of the layout. */
INLINE void observe_beam(struct hit *hit, struct cpu_registers *registers)
{
    struct mutator *mutator = evaluate_site(hit, registers);
    struct beam_scheduler *scheduler =
        bpf_task_storage_get(&beam_schedulers, hit->target.task, NULL, STORAGE_CREATE);
    if (!mutator || !scheduler)
        return;
    struct beam_layout *layout = array_entry(&beam_layouts, FIELD(extra));
    enum beam_moment moment = FIELD(owner);
    FIELD(owner) = FIELD(extra) = ABSENT;
    bool ends = moment == BEAM_COLLECTION_ENDS;
    if (!layout ||
        (ends ? mutator->pause.epoch != mutator->evaluation.epoch : hit->phase != PHASE_OPEN))
        return;
    if (!ends) {
        bpf_probe_read_kernel(&scheduler->code.layout, sizeof(*layout), layout);
        scheduler->code.bias = probe_bias(hit, registers);
        scheduler->code.born = hit->target.born;
        scheduler->process = probe_argument(hit, registers, 0);
    }
    bpf_probe_read_user(scheduler->copy, sizeof(scheduler->copy), scheduler->process);
    scheduler->binaries_key = (struct memory_key){mutator->evaluation.epoch, 0, ERLANG_PID};

    if (moment == BEAM_COLLECTION_BEGINS) {
        u32 needed = probe_argument(hit, registers, 2);
        measure_beam_heap(scheduler, needed, probe_argument(hit, registers, 3));
        FIELD(stop) = mutator->holds = 0;
        begin_pause(mutator);
        add_holds(hit, mutator->holds);
        return;
    }
    if (!ends)
        measure_beam_heap(scheduler, 0, 0);
    bool counts = !ends || end_beam_collection(scheduler, mutator);
    if (counts)
        describe_beam_process(scheduler, mutator);
    interpret_fields(mutator);
    add_holds(hit, mutator->holds);
    if (!counts)
        return;

    struct gc_event *event = &mutator->event;
    bool wants_stack = mutator->wants_allocation_stack || mutator->wants_pause_stack;
    if (ends) {
        walk_beam_stack(scheduler, wants_stack ? MAX_BEAM_FRAMES : 1);
    } else {
        scheduler->dropped_words += scheduler->words;
        scheduler->names[0] = BEAM_UNCOLLECTED;
        scheduler->names[1] = event->own[OWN_PROCESS_NAME];
        scheduler->depth = scheduler->names[1] ? 2 : 1;
        scheduler->cursor = scheduler->stack_end;
    }
    event->own[OWN_FUNCTION] = scheduler->names[0];
    u64 stack = wants_stack ? send_beam_stack(scheduler, &hit->target) : 0;
    if (mutator->wants_allocation_stack)
        event->stack = stack;
    if (mutator->wants_pause_stack)
        event->pause_stack = stack;
    event->own[OWN_HEAP_WAS_FULL] = !ends || scheduler->heap_was_full;
    send_gc_event(mutator);
}

SEC("uprobe")
int on_beam(struct cpu_registers *registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers))
        return 0;
    observe_beam(&hit, registers);
    end_probe(&hit, charged_profile);
    return 0;
}
