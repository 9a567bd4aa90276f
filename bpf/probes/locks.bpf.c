/* Times how long pthread mutexes and rwlocks are held, by the stack that took them. */
#include "include/held_locks.h"
#include "include/uprobe.h"

/* A probe's tag, with the arguments that its site has. */
enum lock_step {
    STEP_LOCK,   /* (lock) */
    STEP_LOCKED, /* (result): the return from a lock function */
    STEP_UNLOCK, /* (lock) */
    STEP_WAIT,   /* (condition, mutex) */
    STEP_WOKEN,  /* the return from a wait, which always has the mutex */
};
EXPORT(enum, lock_step);

#define MAX_HELD 8
#define EOWNERDEAD 130
/* For the mutex of a condition's wait that began before the window. Any release matches it. */
#define SOME_LOCK 1
/* One lock function calls another from no further down the stack. */
#define MAX_NESTED_BYTES 512
/* After this many hits of one thread, a window no longer waits for its holds to end. */
#define MAX_LINGERING_HITS 500

struct hold {
    u64 start;
    u64 end;
    u64 stack;
    u32 pid;
    u32 tid;
    u32 window;
    u32 count; /* of recursive acquisitions */
};
RING(holds, 2 << 20);

struct holder {
    u64 born;
    u32 pid;
    u32 tid;
    u32 window;
    u32 depth;
    u64 lingering_hits;
    /* The call that is asking for a lock. */
    u64 frame; /* 0 if there is none */
    u64 wanted;
    u64 stack;
    u64 left_out;        /* the latest call was for a part of an interpreter's global lock */
    u64 locks[MAX_HELD]; /* 0 for a free slot */
    struct hold holds[MAX_HELD];
};
/* By thread id. The collector reads it too, for the holds that do not end. */
MAP(holders, MAP_HASH, u32, struct holder, 16384, NO_PREALLOC);

INLINE struct holder *begin_lock_probe(struct hit *hit, struct cpu_registers *registers)
{
    if (!begin_probe(hit, registers) || hit->phase == PHASE_CLOSED)
        return NULL;
    u32 tid = hit->target.tid;
    struct holder *holder = bpf_map_lookup_elem(&holders, &tid);
    if (holder && holder->window == hit->window_number && holder->born == hit->target.born)
        return holder;
    if (!(holder = reset_entry(&holders, &tid)))
        return NULL;
    holder->born = hit->target.born;
    holder->pid = hit->target.pid;
    holder->tid = tid;
    holder->window = hit->window_number;
    return holder;
}

/* MAX_HELD if there is none. */
VERIFIED_ONCE int slot_of(struct holder *holder, u64 lock)
{
    int slot = 0;
    while (holder && slot < MAX_HELD && holder->locks[slot] != lock)
        slot++;
    return slot;
}

VERIFIED_ONCE int change_depth(struct holder *holder, int change)
{
    struct lock_depth *shared =
        bpf_task_storage_get(&lock_depths, bpf_get_current_task_btf(), NULL, STORAGE_CREATE);
    if (!holder)
        return 0;
    holder->depth += change;
    if (shared)
        *shared = (struct lock_depth){holder->window, holder->depth};
    return 0;
}

/* Whether a hold began. */
VERIFIED_ONCE int acquire(struct holder *holder)
{
    if (!holder)
        return false;
    u64 slot = (u32)slot_of(holder, holder->wanted);
    OPAQUE(slot);
    if (slot < MAX_HELD) {
        holder->holds[slot].count++;
        return false;
    }
    slot = (u32)slot_of(holder, 0);
    OPAQUE(slot);
    if (slot >= MAX_HELD) {
        count_loss(holder->pid, PROFILE_LOCK_HELD, 0);
        return false;
    }
    change_depth(holder, 1);
    holder->holds[slot] = (struct hold){
        bpf_ktime_get_ns(), 0, holder->stack, holder->pid, holder->tid, holder->window, 1};
    holder->locks[slot] = holder->wanted;
    return true;
}

/* Whether a hold ended. */
VERIFIED_ONCE int release(struct holder *holder, u64 lock, u64 now)
{
    u64 slot = (u32)slot_of(holder, lock);
    if (slot >= MAX_HELD)
        slot = (u32)slot_of(holder, SOME_LOCK);
    OPAQUE(slot);
    if (!holder || !lock || slot >= MAX_HELD || --holder->holds[slot].count)
        return false;
    struct hold hold = holder->holds[slot];
    hold.end = now;
    holder->locks[slot] = 0;
    change_depth(holder, -1);
    if (!holder->left_out &&
        bpf_ringbuf_output(&holds, &hold, sizeof(hold), wakeup_if_filling(&holds)))
        count_loss(hold.pid, PROFILE_LOCK_HELD, now - hold.start);
    return true;
}

/* The mutexes within a GIL are held for an instant, which says nothing of who holds the GIL. */
INLINE bool is_left_out(const struct hit *hit, u64 lock)
{
    struct walk *walk = hit->target.layout & 1 ? claim_walk() : NULL;
    bool left_out = is_global_lock(walk, &hit->target, lock, false);
    if (walk)
        release_walk(walk);
    return left_out;
}

WALKING_PROBE(enter_lock_call, registers)
{
    struct hit hit;
    struct holder *holder = begin_lock_probe(&hit, registers);
    if (!holder)
        return 0;
    u64 lock = hit.tag == STEP_WAIT ? probe_argument(&hit, registers, 1)
                                    : probe_argument(&hit, registers, 0);
    u64 frame = probe_frame(&hit, registers);
    bool nested = holder->wanted == lock && holder->frame - frame - 1 < MAX_NESTED_BYTES;
    if (!nested) {
        holder->frame = 0;
        holder->left_out = is_left_out(&hit, lock);
        if (hit.tag != STEP_LOCK && release(holder, lock, hit.target.time))
            add_holds(&hit, -1);
        /* The stack is taken before the lock is, so that nobody waits for the walk. */
        if (hit.tag != STEP_UNLOCK && hit.phase == PHASE_OPEN && !holder->left_out) {
            holder->frame = frame;
            holder->wanted = lock;
            holder->stack = probe_stack(&hit);
            if (hit.tag == STEP_LOCK)
                add_holds(&hit, 1);
        }
    }
    if (hit.phase == PHASE_LINGER && ++holder->lingering_hits > MAX_LINGERING_HITS)
        hit.window->holds = 0;
    end_probe(&hit, PROFILE_LOCK_HELD);
    return 0;
}

/* A hold belongs to the window in which its lock was asked for, or its condition's wait ended. */
WALKING_PROBE(leave_lock_call, registers)
{
    struct hit hit;
    struct holder *holder = begin_lock_probe(&hit, registers);
    if (!holder)
        return 0;
    /* A wait's exit is probed a few instructions early, where the frame is known only roughly. */
    u64 below = holder->frame - probe_frame(&hit, registers);
    bool expected = hit.tag == STEP_LOCKED ? !below : below < MAX_NESTED_BYTES;
    if (expected)
        holder->frame = 0;
    if (hit.tag == STEP_LOCKED && expected) {
        u32 error = probe_argument(&hit, registers, 0);
        if ((error && error != EOWNERDEAD) || !acquire(holder))
            add_holds(&hit, -1);
    } else if (hit.tag == STEP_WOKEN && hit.phase == PHASE_OPEN && (expected || !holder->depth) &&
               !holder->left_out) {
        if (!expected) {
            holder->wanted = SOME_LOCK;
            holder->stack = probe_stack(&hit);
        }
        if (acquire(holder))
            add_holds(&hit, 1);
    }
    end_probe(&hit, PROFILE_LOCK_HELD);
    return 0;
}
