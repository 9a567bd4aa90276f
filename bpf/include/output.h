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
MAP(loss_count, MAP_ARRAY, u32, u64, 1, MMAPABLE);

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
MAP(turn_wanted, MAP_ARRAY, u32, u64, 1, MMAPABLE);

/* Has the collector's loop take a turn. */
VERIFIED_ONCE int wake_collector(void)
{
    u64 *wanted = array_entry(&turn_wanted, 0);
    if (wanted)
        *wanted = true;
    void *nothing = bpf_ringbuf_reserve(&events, sizeof(struct event), 0);
    if (nothing)
        bpf_ringbuf_discard(nothing, RING_FORCE_WAKEUP);
    return 0;
}

VERIFIED_ONCE int count_loss(u32 pid, u32 profile, s64 weight)
{
    struct loss_key key = {pid, profile};
    struct loss none = {};
    bpf_map_update_elem(&losses, &key, &none, UPDATE_NOEXIST);
    struct loss *loss = bpf_map_lookup_elem(&losses, &key);
    if (!loss) {
        /* The collector keeps an entry for PID 0, so that a full map loses only the process. */
        key.pid = 0;
        loss = bpf_map_lookup_elem(&losses, &key);
    }
    if (loss) {
        __sync_fetch_and_add(&loss->count, 1);
        __sync_fetch_and_add(&loss->weight, weight);
    }
    u64 *count = array_entry(&loss_count, 0);
    if (count)
        __sync_fetch_and_add(count, 1);
    return 0;
}

INLINE void emit_event(const struct target *target, enum profile profile, u64 stack, s64 weight)
{
    struct event event = {target->time, stack, weight, target->pid, target->tid, profile};
    if (stack == STACK_LOST ||
        bpf_ringbuf_output(&events, &event, sizeof(event), wakeup_if_filling(&events)))
        count_loss(target->pid, profile, weight);
}

/* Adds the time since `find_target` to what a profile has cost. */
INLINE void charge(const struct target *target, enum profile profile)
{
    struct cost *cost = array_entry(&costs, profile);
    if (cost) {
        cost->calls++;
        cost->nanoseconds += bpf_ktime_get_ns() - target->time;
    }
}
