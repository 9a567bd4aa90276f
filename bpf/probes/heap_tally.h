/* Sums of allocations and frees. They are kept here, so that no reader can fall behind and lose a
 * free. The collector empties one of two maps each second while the other fills. */
#pragma once

#include "include/uprobe.h"

enum tally_kind {
    TALLY_ALLOCATED, /* `bucket` is of the size */
    TALLY_RELEASED,  /* `stack` allocated the blocks; `bucket` is of their lifetime */
    TALLY_FREE_CALL, /* `stack` freed them; `bucket` is 1 if their size is unknown */
    TALLY_UNTRACKED, /* not remembered: for lack of room, or of the address if `bucket` is 1 */
};

struct tally_key {
    u64 stack;
    u64 born;   /* tells apart the programs that a process runs in one window */
    u32 window; /* which also names the process */
    u32 tid;
    u32 kind;
    u32 bucket; /* the bits that the value needs */
};

/* `blocks` and `bytes` are estimates from `samples` calls. */
struct tally {
    u64 samples;
    u64 blocks;
    u64 bytes;
};
MAP(heap_tallies_0, MAP_HASH, struct tally_key, struct tally, 32768, NO_PREALLOC);
MAP(heap_tallies_1, MAP_HASH, struct tally_key, struct tally, 32768, NO_PREALLOC);

struct heap_control {
    u64 filling; /* which map of tallies */
    u64 rows[2];
    u64 most_rows; /* beyond this new stacks become [other], which leaves room for releases */
    u64 sample_nanoseconds;
    u64 samples;
    u64 idle;
};
GLOBAL(struct heap_control, heap_control);

/* By PID modulo the size. Processes that share an entry still get unbiased weights. */
#define HEAP_PROCESSES 16384
struct heap_process {
    u64 interval;   /* a block of this many bytes is always sampled, smaller ones in proportion */
    s64 net_blocks; /* every allocation that was seen, less every free */
    u64 lost_frees;
    u32 fingerprinted; /* the latest window whose survivors have been collected */
    bool has_blocks;
    bool has_survivors;
    u8 beneath;    /* 1 + the known allocator that an unknown malloc has called, or 0 */
    u8 unused[33]; /* a cache line each */
};
MAP(heap_processes, MAP_ARRAY, u32, struct heap_process, HEAP_PROCESSES, MMAPABLE);

INLINE struct heap_process *heap_process(u32 pid)
{
    return array_entry(&heap_processes, pid % HEAP_PROCESSES);
}

INLINE u32 bit_length(u64 value)
{
    u64 bits = 0;
#pragma unroll
    for (int step = 32; step; step /= 2) {
        /* Without a branch, so that the verifier has one path to follow. */
        u64 above = value >> step;
        OPAQUE(above);
        u64 shift = (-above >> 63) * step;
        value >>= shift;
        bits += shift;
    }
    return bits + value;
}

/* The kernel inlines a lookup only where the map is a constant. The jump, which the verifier drops,
 * keeps the compiler from merging the two calls. */
INLINE struct tally *find_tally(bool second, const struct tally_key *key)
{
    if (!second)
        return bpf_map_lookup_elem(&heap_tallies_0, key);
    struct tally *tally = bpf_map_lookup_elem(&heap_tallies_1, key);
    asm volatile("goto +0");
    return tally;
}

/* False if the key is new and there is no room; `may_fill` lets it use the reserve. */
VERIFIED_ONCE int add_tally(const struct tally_key *what, const struct tally *amount, int may_fill)
{
    if (!what || !amount)
        return false;
    /* 6.1 takes a key or a value from the stack, but not from a global function's argument. */
    struct tally_key key = *what;
    struct tally more = *amount;
    bool second = *(volatile u64 *)&heap_control.filling;
    void *map = second ? (void *)&heap_tallies_1 : (void *)&heap_tallies_0;
    u64 *rows = second ? &heap_control.rows[1] : &heap_control.rows[0];
    struct tally *tally = find_tally(second, &key);
    if (!tally) {
        if (!may_fill && *rows >= heap_control.most_rows)
            return false;
        if (!bpf_map_update_elem(map, &key, &more, UPDATE_NOEXIST)) {
            __sync_fetch_and_add(rows, 1);
            return true;
        }
        if (!(tally = bpf_map_lookup_elem(map, &key)))
            return false;
    }
    __sync_fetch_and_add(&tally->samples, more.samples);
    __sync_fetch_and_add(&tally->blocks, more.blocks);
    __sync_fetch_and_add(&tally->bytes, more.bytes);
    return true;
}

/* Changes the key's stack to STACK_OTHER if that is where the tally went. */
INLINE bool add_tally_or_other(struct tally_key *key, const struct tally *more)
{
    if (add_tally(key, more, key->stack < FIRST_STACK_KEY))
        return true;
    key->stack = STACK_OTHER;
    return add_tally(key, more, true);
}

EXPORT(enum, tally_kind);
