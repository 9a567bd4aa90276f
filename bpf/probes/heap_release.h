/* Takes what a call frees out of the maps of live blocks: a block, or a part of a mapping. */
#pragma once

#include "probes/heap_call.h"

/* Takes a block that is being freed into `release`. False if it was not tracked. */
INLINE bool take_released(struct heap_thread *thread, u64 address)
{
    enum block_map place = take_block(thread->pid, thread->window, address, &thread->release.block);
    thread->holds -= place == IN_RECENT_MAP;
    thread->release.partial = false;
    return place;
}

/* A block of an earlier window may have been freed long ago, unseen. */
INLINE bool is_current(const struct heap_thread *thread, const struct block *block)
{
    return block->time >= thread->born && (!windows_possible || block->window == thread->window);
}

INLINE u64 page_end(u64 address)
{
    return (address + PAGE_SIZE - 1) & -(u64)PAGE_SIZE;
}

/* Puts the thread's `block` in a map. False if there is no room. */
INLINE bool keep_own_block(struct heap_thread *thread, u64 address)
{
    const struct block *block = &thread->block;
    /* A continued block is wanted as it is at the end of the window, however long that is. */
    bool recent =
        thread->time - thread->window_start < RECENT_NANOSECONDS || block->shape & BLOCK_CONTINUED;
    enum block_map place = keep_block(thread->pid, address, block, recent);
    thread->holds += place == IN_RECENT_MAP;
    return place;
}

VERIFIED_ONCE int note_mapping(struct heap_thread *thread, u64 start, u64 size)
{
    if (!thread)
        return 0;
    thread->last_mapping = start;
    thread->last_mapping_end = page_end(start + size);
    u64 key = block_key(thread->pid, thread->last_mapping_end);
    return bpf_map_update_elem(&heap_mapping_starts, &key, &start, UPDATE_ANY);
}

/* Where a mapping starts that has this range as its tail or, if it is the thread's last, within. */
VERIFIED_ONCE u64 mapping_around(struct heap_thread *thread, u64 address, u64 end)
{
    if (!thread)
        return 0;
    if (thread->last_mapping < address && address < thread->last_mapping_end)
        return thread->last_mapping;
    u64 key = block_key(thread->pid, end);
    u64 *start = bpf_map_lookup_elem(&heap_mapping_starts, &key);
    return start && *start < address ? *start : 0;
}

/* Keeps a part of the block in `release`, and returns its size; 0 if it is not kept. */
INLINE u64 keep_part(struct heap_thread *thread, u64 start, u64 end)
{
    if (start >= end)
        return 0;
    thread->block = thread->release.block;
    set_block_size(&thread->block, end - start);
    if (!keep_own_block(thread, start))
        return 0;
    note_mapping(thread, start, end - start);
    return end - start;
}

/* Like `take_released`, for the arguments of a munmap. */
VERIFIED_ONCE int take_unmapped(struct heap_thread *thread)
{
    if (!thread)
        return false;
    u64 address = thread->arguments[0], end = page_end(address + thread->arguments[1]);
    u64 start = address;
    if (address % PAGE_SIZE || end <= address) /* the call will fail */
        return false;
    if (!take_released(thread, start)) {
        start = mapping_around(thread, address, end);
        if (!start || !take_released(thread, start))
            return false;
    }
    struct block *block = &thread->release.block;
    if (!is_current(thread, block))
        return true;
    u64 block_end = start + block_size(block);
    u64 front = keep_part(thread, start, address < block_end ? address : block_end);
    u64 back = keep_part(thread, end, block_end);
    set_block_size(block, block_size(block) - front - back);
    thread->release.partial = front || back;
    if (front && back) {
        struct tally_key key = {block->stack, thread->born,    thread->window,
                                block->tid,   TALLY_ALLOCATED, bit_length(back)};
        struct tally one_more = {1, block_weight(block)};
        add_tally(&key, &one_more, true);
    }
    return address < block_end;
}

/* For a call that frees what its first argument points to. */
INLINE bool take_argument(struct heap_thread *thread)
{
    if (signature_of(thread->hit_tag) == SIGNATURE_MUNMAP)
        return take_unmapped(thread);
    return take_released(thread, thread->arguments[0]);
}
