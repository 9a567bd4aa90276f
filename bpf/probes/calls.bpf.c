/* Counts and times the calls of chosen functions, for each thread. */
#include "include/allocated.h"
#include "include/uprobe.h"

/* One instruction can be both an entry and an exit. */
struct call_tag {
    u32 function;
    bool enters;
    bool loops; /* the entry is also the head of a loop */
    bool leaves;
    bool cuts; /* it leaves by a tail call into code that has no probes */
};
EXPORT(struct, call_tag);

/* Functions that tail-call each other share a frame, and all end when it does. */
#define CHAIN 4

struct frame_key {
    u64 frame;
    u64 pid;
};

struct running_call {
    u64 function;
    u64 start;
    u64 allocated;
    u64 overhead;
};

struct running_calls {
    u64 caller;
    u64 born;
    u32 tid;
    u16 count;
    bool cut; /* they left by an unprobed tail call; only `finish_call` can time them */
    struct running_call calls[CHAIN];
};
/* A call that is left by an exception or longjmp never ends. */
MAP(running_calls, MAP_LRU_HASH, struct frame_key, struct running_calls, 32768, 0);

/* The time that our probes have taken from a thread. It is subtracted from its calls. */
MAP(probe_overhead, MAP_TASK_STORAGE, int, u64, 0, NO_PREALLOC);

struct totals_key {
    u64 born;
    u32 pid;
    u32 tid;
    u64 function;
};

struct call_totals {
    u64 calls;
    u64 timed;
    u64 cut;
    u64 nanoseconds;
    u64 longest;
    u64 bytes;
};
MAP(call_totals, MAP_HASH, struct totals_key, struct call_totals, 16384, 0);
GLOBAL(u64, other_calls);

INLINE struct call_totals *totals_of(const struct target *target, u64 function)
{
    struct totals_key key = {target->born, target->pid, target->tid, function};
    return lookup_or_insert(&call_totals, &key);
}

INLINE void enter(const struct hit *hit, struct frame_key *key, u64 caller,
                  struct running_call call)
{
    struct running_calls *running = bpf_map_lookup_elem(&running_calls, key);
    bool chained =
        running && !running->cut && running->caller == caller && running->born == hit->target.born;
    bool again = false;
#pragma unroll
    for (int i = 0; i < CHAIN; i++)
        again |= chained && i < running->count && running->calls[i].function == call.function;
    if (again && TAG_AS(call_tag, hit->tag).loops)
        return;

    struct call_totals *totals = totals_of(&hit->target, call.function);
    if (totals)
        totals->calls++;
    else
        __sync_fetch_and_add(&other_calls, 1);
    if (!chained || again) {
        struct running_calls fresh = {caller, hit->target.born, hit->target.tid, 1, false, {call}};
        bpf_map_update_elem(&running_calls, key, &fresh, UPDATE_ANY);
        return;
    }
    u64 count = running->count;
    OPAQUE(count);
    if (count < CHAIN) {
        running->calls[count] = call;
        running->count = count + 1;
    }
}

INLINE void leave(const struct hit *hit, struct frame_key *key, u64 caller, struct running_call now,
                  bool returned)
{
    struct running_calls *running = bpf_map_lookup_elem(&running_calls, key);
    if (!running || (running->cut && !returned))
        return;
    bool cuts = TAG_AS(call_tag, hit->tag).cuts;
    bool ours = running->caller == caller && running->born == hit->target.born;
    /* A goroutine or a fiber may have moved to another thread, whose counters say nothing. */
    bool stayed = running->tid == hit->target.tid;
    for (int i = 0; i < CHAIN && i < running->count && ours; i++) {
        struct running_call *call = &running->calls[i];
        struct call_totals *totals = totals_of(&hit->target, call->function);
        if (!totals)
            continue;
        if (cuts) {
            totals->cut++;
            continue;
        }
        totals->cut -= running->cut && totals->cut;
        s64 time = now.start - call->start - (stayed ? now.overhead - call->overhead : 0);
        if (time < 0)
            time = 0;
        totals->timed++;
        totals->nanoseconds += time;
        if (time > totals->longest)
            totals->longest = time;
        if (stayed)
            totals->bytes += now.allocated - call->allocated;
    }
    if (ours && cuts)
        running->cut = true;
    else
        bpf_map_delete_elem(&running_calls, key);
}

INLINE int see_call(struct cpu_registers *registers, bool returned)
{
    struct hit hit;
    if (!begin_probe(&hit, registers) || hit.phase != PHASE_OPEN)
        return 0;
    u64 *overhead = bpf_task_storage_get(&probe_overhead, hit.target.task, NULL, STORAGE_CREATE);
    u64 *allocated = bpf_task_storage_get(&allocated_bytes, hit.target.task, NULL, STORAGE_CREATE);
    struct frame_key key = {probe_frame(&hit, registers), hit.target.pid};
    u64 caller = probe_caller(&hit, registers);
    struct call_tag tag = TAG_AS(call_tag, hit.tag);
    struct running_call now = {
        .function = tag.function,
        .start = hit.target.time,
        .allocated = allocated ? *allocated : 0,
        .overhead = overhead ? *overhead : 0,
    };
    if (tag.enters)
        enter(&hit, &key, caller, now);
    if (tag.leaves || returned)
        leave(&hit, &key, caller, now, returned);
    if (overhead)
        *overhead += hit.site->cost + bpf_ktime_get_ns() - hit.target.time;
    end_probe(&hit, PROFILE_COUNT);
    return 0;
}

SEC("uprobe")
int count_call(struct cpu_registers *registers)
{
    return see_call(registers, false);
}

/* After a call, in the caller. The return address is still there, below the stack pointer. */
SEC("uprobe")
int finish_call(struct cpu_registers *registers)
{
    return see_call(registers, true);
}
