/* The sampled blocks that have not been freed, and the fingerprints of those that outlive their
 * window. ebpfprof/capture/collectors/heap/fingerprints.py takes the same fingerprints from
 * outside. */
#pragma once

#include "probes/heap_tally.h"

#define FINGERPRINT_WORDS 8
/* Blocks from the start of a window go in a small map, which is quick to search at its end. */
#define RECENT_NANOSECONDS 250000000

/* How a block's key and `shape` are packed. */
enum block_packing {
    BLOCK_ALIGNMENT_BITS = 3,
    BLOCK_PID_SHIFT = 42,
    BLOCK_WEIGHT_BITS = 12,
    BLOCK_CONTINUED = 1 << 15, /* a resize has made it from a block that is older than the window */
    BLOCK_SIZE_SHIFT = 16,
};

enum allocator {
    ALLOCATOR_GLIBC,
    ALLOCATOR_MUSL,
    ALLOCATOR_JEMALLOC,
    ALLOCATOR_TCMALLOC,
    ALLOCATOR_MIMALLOC,
    ALLOCATOR_CUSTOM,
    ALLOCATOR_MMAP,
};

/* With an 8-byte key this just fits the kernel's 96-byte size class. */
struct block {
    u64 stack;
    u64 time;
    u64 shape; /* size (48 bits), continued (1), enum allocator (3), blocks it stands for (12) */
    u32 tid;
    u32 window;
};

struct survivor {
    struct block block;
    u32 words[FINGERPRINT_WORDS]; /* hashes */
    u64 header;    /* the word before the block, where that is the allocator's and not data */
    u32 written;   /* a bit for each word that has changed since the block was allocated */
    u32 came_back; /* its address has since been freed or allocated */
};

MAP(heap_blocks, MAP_HASH, u64, struct block, 131072, NO_PREALLOC);
MAP(heap_recent, MAP_HASH, u64, struct survivor, 16384, NO_PREALLOC);
MAP(heap_survivors, MAP_HASH, u64, struct survivor, 65536, NO_PREALLOC);
/* The start of a mapping by the key of its end, for a munmap of its tail. Only a hint. */
MAP(heap_mapping_starts, MAP_LRU_HASH, u64, u64, 4096, 0);

SETTING bool windows_possible = true;
SETTING u64 fingerprint_factor = 1;

/* Two bits overlap, so blocks of two processes are confused only if they lie exactly a multiple of
 * 2^45 bytes apart. */
INLINE u64 block_key(u32 pid, u64 address)
{
    return (address >> BLOCK_ALIGNMENT_BITS) ^ (u64)pid << BLOCK_PID_SHIFT;
}

INLINE u64 block_size(const struct block *block)
{
    return block->shape >> BLOCK_SIZE_SHIFT;
}

INLINE void set_block_size(struct block *block, u64 size)
{
    block->shape = size << BLOCK_SIZE_SHIFT | (block->shape & ((1 << BLOCK_SIZE_SHIFT) - 1));
}

INLINE u64 block_weight(const struct block *block)
{
    return block->shape & ((1 << BLOCK_WEIGHT_BITS) - 1);
}

INLINE enum allocator block_allocator(const struct block *block)
{
    return block->shape >> BLOCK_WEIGHT_BITS & 7;
}

/* A page that was never touched cannot be read from here. It holds zeros, as a failed read does. */
VERIFIED_ONCE int take_fingerprint(struct survivor *survivor, u64 address)
{
    if (!survivor)
        return 0;
    u64 words[FINGERPRINT_WORDS] = {};
    u64 size = block_size(&survivor->block) & ~7ull;
    OPAQUE(size);
    if (size > sizeof(words))
        size = sizeof(words);
    if (size < 8)
        size = 8;
    bpf_probe_read_user(words, size, address);
    u64 written = 0;
#pragma unroll
    for (int i = 0; i < FINGERPRINT_WORDS; i++) {
        u32 hash = (words[i] ^ words[i] >> 29) * fingerprint_factor >> 32;
        u64 difference = hash ^ survivor->words[i];
        OPAQUE(difference);
        written |= -difference >> 63 << i;
        survivor->words[i] = hash;
    }
    survivor->written = written;
    return 0;
}

/* Where a block was put or found. */
enum block_map {
    IN_NO_MAP,
    IN_OLDER_MAP,
    IN_RECENT_MAP
};

/* Removes the block at an address that is being freed or has just been allocated again. */
VERIFIED_ONCE int take_block(u32 pid, u32 window, u64 address, struct block *taken)
{
    struct heap_process *process = heap_process(pid);
    u64 key = block_key(pid, address);
    if (!process || !taken)
        return false;
    if (windows_possible) {
        /* In this order, so that a block that is being moved is found in one map or the other. */
        struct survivor *found = bpf_map_lookup_elem(&heap_recent, &key);
        if (found) {
            *taken = found->block;
            if (!bpf_map_delete_elem(&heap_recent, &key))
                return taken->window == window ? IN_RECENT_MAP : IN_OLDER_MAP;
        }
        if (process->has_survivors && (found = bpf_map_lookup_elem(&heap_survivors, &key))) {
            *taken = found->block;
            if (taken->window == window)
                return !bpf_map_delete_elem(&heap_survivors, &key);
            found->came_back = true;
        }
    }
    struct block *block = process->has_blocks ? bpf_map_lookup_elem(&heap_blocks, &key) : NULL;
    if (!block)
        return false;
    *taken = *block;
    return !bpf_map_delete_elem(&heap_blocks, &key);
}

VERIFIED_ONCE int keep_block(u32 pid, u64 address, const struct block *block, int recent)
{
    struct heap_process *process = heap_process(pid);
    u64 key = block_key(pid, address);
    if (!process || !block)
        return false;
    struct survivor new = {*block};
    if (windows_possible && recent) {
        take_fingerprint(&new, address);
        if (!bpf_map_update_elem(&heap_recent, &key, &new, UPDATE_ANY))
            return IN_RECENT_MAP;
    }
    if (!process->has_blocks)
        process->has_blocks = true;
    return !bpf_map_update_elem(&heap_blocks, &key, &new.block, UPDATE_ANY);
}

struct closing_window {
    u32 pid;
    u32 number;
};

CALLBACK long collect_survivor(void *map, u64 *key, struct survivor *survivor,
                               struct closing_window *window)
{
    if (survivor->block.window != window->number)
        return 0;
    u64 address = (*key ^ block_key(window->pid, 0)) << BLOCK_ALIGNMENT_BITS;
    take_fingerprint(survivor, address);
    if (block_allocator(&survivor->block) <= ALLOCATOR_MUSL)
        bpf_probe_read_user(&survivor->header, sizeof(u64), address - sizeof(u64));
    bpf_map_update_elem(&heap_survivors, key, survivor, UPDATE_ANY);
    /* If another thread has freed it meanwhile, that thread may not have found it there yet. */
    u64 own_key = *key;
    if (bpf_map_delete_elem(&heap_recent, &own_key))
        bpf_map_delete_elem(&heap_survivors, &own_key);
    return 0;
}

/* Runs while `free` is still probed, so the fingerprints are surely of the blocks' own contents.
 * A moment later a block could have been freed, and its address taken by one that leaks.
 * True for the one thread that does it. */
VERIFIED_ONCE int collect_survivors(u32 pid, u32 window_number)
{
    struct heap_process *process = heap_process(pid);
    if (!windows_possible || !process || process->fingerprinted == window_number ||
        __sync_lock_test_and_set(&process->fingerprinted, window_number) == window_number)
        return false;
    process->has_survivors = true;
    struct closing_window window = {pid, window_number};
    bpf_for_each_map_elem(&heap_recent, collect_survivor, &window, 0);
    return true;
}

EXPORT(enum, allocator);
EXPORT(enum, block_packing);
