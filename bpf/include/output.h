/* The rings to the collector, and the account of what they could not take. */
#pragma once

#include "include/records.h"
#include "include/targets.h"

/* The loader makes them larger on a host with many CPUs. */
RING(events, 1 << 20);
RING(stacks, 1 << 20);
RING(waiting_walks, 4 << 20); /* struct stack_page and struct walk */

struct loss_key {
    u32 pid;
    u32 profile;
};

struct loss {
    u64 count;
    s64 weight;
};
/* Preallocated, so that counting a loss does not itself fail when memory is short. */
MAP(losses, MAP_HASH, struct loss_key, struct loss, 2048, 0);

/* Tells the collector at a glance whether `losses` is worth reading. */
GLOBAL(u64, loss_count);

struct cost {
    u64 calls;
    u64 nanoseconds;
};
MAP(costs, MAP_PERCPU_ARRAY, u32, struct cost, PROFILE_COUNT, 0);

/* The collector reads on its own clock. It is woken only when a ring starts to fill. */
INLINE u64 wakeup_if_filling(void *ring)
{
    u64 used = bpf_ringbuf_query(ring, RING_AVAILABLE_DATA);
    return used > bpf_ringbuf_query(ring, RING_SIZE) / 4 ? RING_FORCE_WAKEUP : RING_NO_WAKEUP;
}

/* The collector clears it before each turn. A turn that is under way may empty the ring, and with
 * that undo the wake-up. */
GLOBAL(u64, turn_wanted);

/* Has the collector's loop take a turn. */
VERIFIED_ONCE int wake_collector(void)
{
    turn_wanted = true;
    void *nothing = bpf_ringbuf_reserve(&events, sizeof(struct event), 0);
    if (nothing)
        bpf_ringbuf_discard(nothing, RING_FORCE_WAKEUP);
    return 0;
}

VERIFIED_ONCE int count_loss(u32 pid, u32 profile, s64 weight)
{
    struct loss_key key = {pid, profile};
    struct loss *loss = lookup_or_insert(&losses, &key);
    if (!loss) {
        /* The collector keeps an entry for PID 0, so that a full map loses only the process. */
        key.pid = 0;
        loss = bpf_map_lookup_elem(&losses, &key);
    }
    if (loss) {
        __sync_fetch_and_add(&loss->count, 1);
        __sync_fetch_and_add(&loss->weight, weight);
    }
    __sync_fetch_and_add(&loss_count, 1);
    return 0;
}

INLINE void emit_event(const struct target *target, enum profile profile, u64 stack, s64 weight)
{
    struct event event = {target->time, stack, weight, target->pid, target->tid, profile};
    if (stack == STACK_LOST ||
        bpf_ringbuf_output(&events, &event, sizeof(event), wakeup_if_filling(&events)))
        count_loss(target->pid, profile, weight);
}

INLINE void add_cost(enum profile profile, u64 nanoseconds)
{
    struct cost *cost = array_entry(&costs, profile);
    if (cost) {
        cost->calls++;
        cost->nanoseconds += nanoseconds;
    }
}
