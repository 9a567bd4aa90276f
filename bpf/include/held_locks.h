/* Which allocations are made with a lock held. The programs of --locks say who holds one, and the
 * heap's programs count. The core object holds these maps, so that they share them. */
#pragma once

#include "include/kernel.h"

struct lock_depth {
    u32 window;
    u32 depth;
};
MAP(lock_depths, MAP_TASK_STORAGE, int, struct lock_depth, 0, NO_PREALLOC);

/* The processes whose lock probes stay armed, each with the number of that window, or with 0 while
 * there has been no other. */
MAP(lock_windows, MAP_HASH, u32, u32, 1024, NO_PREALLOC);

struct allocation_site {
    u64 stack;
    u32 pid;
    u32 tid;
};

struct watched_allocations {
    u64 watched;
    u64 locked;
};
MAP(watched_allocations, MAP_HASH, struct allocation_site, struct watched_allocations, 4096,
    NO_PREALLOC);

/* For the running thread. `blocks` is the weight of a sample. */
VERIFIED_ONCE int note_locks_held(u32 pid, u32 tid, u64 stack, u64 blocks)
{
    struct allocation_site site = {stack, pid, tid};
    u32 *window = bpf_map_lookup_elem(&lock_windows, &site.pid);
    if (!window)
        return 0;
    struct lock_depth *held =
        bpf_task_storage_get(&lock_depths, bpf_get_current_task_btf(), NULL, 0);
    bool locked = held && held->depth && (!*window || held->window == *window);
    struct watched_allocations more = {blocks, locked ? blocks : 0};
    struct watched_allocations *sums = bpf_map_lookup_elem(&watched_allocations, &site);
    if (!sums)
        return bpf_map_update_elem(&watched_allocations, &site, &more, UPDATE_NOEXIST);
    sums->watched += more.watched;
    sums->locked += more.locked;
    return 0;
}
