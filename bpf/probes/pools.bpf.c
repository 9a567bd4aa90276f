/* Pool and arena allocators. Where their arguments are comes from a declaration. */
#include "include/uprobe.h"

struct pool_tag {
    u16 function;            /* its index in `declared` */
    bool alloc, free, reset; /* the entry of such a function */
    bool returns;
    bool loses_result; /* it leaves by a tail call that cannot be followed */
    u8 unused;
};
EXPORT(struct, pool_tag);

#define MAX_STEPS 3
#define NAME_SIZE 32
#define LARGEST_OBJECT (1ull << 40)

/* Starts from an argument, or from 0. Each step adds its offset and, if it has a size, loads. */
struct expression {
    s32 offsets[MAX_STEPS];
    u8 sizes[MAX_STEPS];
    u8 argument;
    bool has_argument;
};

struct declared {
    struct expression pool;
    struct expression size;
    struct expression name;
    struct expression object;
    u32 allocator;
    u32 has_free; /* without one, no object needs to be remembered */
};
MAP(declared, MAP_ARRAY, u32, struct declared, 256, MMAPABLE);

struct pool_key {
    u64 born;
    u64 address;
    u32 pid;
    u32 allocator;
};

struct pool {
    u64 allocs;
    u64 frees;
    u64 bytes;
    u64 unsized;
    u64 resets;
    u64 untracked; /* allocations whose addresses are not known */
    s64 live;
    s64 live_bytes;
    u8 name[NAME_SIZE];
};
MAP(pools, MAP_HASH, struct pool_key, struct pool, 4096, 0);
GLOBAL(u64, other_allocs);

struct object {
    u64 pool;
    u64 size;
    u64 resets; /* its pool's count at the time; a later reset has freed it */
    u64 time;
};
MAP(pool_objects, MAP_HASH, struct pool_key, struct object, 1 << 17, NO_PREALLOC);

/* The window in which a process was first seen. After that window, frees may have been missed. */
MAP(first_windows, MAP_LRU_HASH, struct pool_key, u32, 4096, 0);

struct call_key {
    u64 frame;
    u64 tid;
};

struct pool_call {
    struct object object;
    u32 allocator;
    u32 has_free;
    u64 window_number;
};
MAP(pool_calls, MAP_LRU_HASH, struct call_key, struct pool_call, 8192, 0);

struct arguments {
    u64 values[6];
};

VERIFIED_ONCE u64 evaluate(const struct expression *expression, const struct arguments *arguments)
{
    if (!expression || !arguments)
        return 0;
    u64 index = expression->argument;
    OPAQUE(index);
    u64 value = expression->has_argument && index < 6 ? arguments->values[index] : 0;
#pragma unroll
    for (int i = 0; i < MAX_STEPS; i++) {
        u64 size = expression->sizes[i], address = value += expression->offsets[i];
        if (!size)
            continue;
        OPAQUE(size);
        if (size <= 8) {
            u64 word = 0;
            if (bpf_probe_read_user(&word, size, address))
                return 0;
            value = word;
        }
    }
    return value;
}

INLINE bool has_missed_nothing(const struct hit *hit)
{
    struct pool_key key = {.born = hit->target.born, .pid = hit->target.pid};
    u32 *first = bpf_map_lookup_elem(&first_windows, &key);
    if (!first)
        bpf_map_update_elem(&first_windows, &key, &hit->window_number, UPDATE_NOEXIST);
    return !first || *first == hit->window_number;
}

/* `key` is the object's. Returns its pool, if the object was known. */
INLINE struct pool *forget_object(struct pool_key key)
{
    struct object *found = bpf_map_lookup_elem(&pool_objects, &key);
    if (!found)
        return NULL;
    struct object object = *found;
    if (bpf_map_delete_elem(&pool_objects, &key))
        return NULL;
    key.address = object.pool;
    struct pool *pool = bpf_map_lookup_elem(&pools, &key);
    if (pool && pool->resets == object.resets) {
        __sync_fetch_and_add(&pool->live, -1);
        __sync_fetch_and_add(&pool->live_bytes, -object.size);
    }
    return pool;
}

INLINE void finish_allocation(const struct hit *hit, struct pool_call *call, u64 address)
{
    struct pool_key key = {hit->target.born, address, hit->target.pid, call->allocator};
    bool known = !TAG_AS(pool_tag, hit->tag).loses_result;
    if (known && !address)
        return;
    struct object *same = known ? bpf_map_lookup_elem(&pool_objects, &key) : NULL;
    if (same && same->time >= call->object.time)
        return; /* A declared function that this one called has counted it. */
    if (same)
        forget_object(key);

    struct pool_key of_pool = key;
    of_pool.address = call->object.pool;
    struct pool *pool = bpf_map_lookup_elem(&pools, &of_pool);
    if (!pool) {
        __sync_fetch_and_add(&other_allocs, 1);
        return;
    }
    __sync_fetch_and_add(&pool->allocs, 1);
    __sync_fetch_and_add(&pool->bytes, call->object.size);
    if (!call->object.size)
        __sync_fetch_and_add(&pool->unsized, 1);
    call->object.resets = pool->resets;
    if (call->has_free && !(known && has_missed_nothing(hit) &&
                            !bpf_map_update_elem(&pool_objects, &key, &call->object, UPDATE_ANY))) {
        __sync_fetch_and_add(&pool->untracked, 1);
        return;
    }
    __sync_fetch_and_add(&pool->live, 1);
    __sync_fetch_and_add(&pool->live_bytes, call->object.size);
}

INLINE void begin_call(const struct hit *hit, struct cpu_registers *registers)
{
    struct pool_tag tag = TAG_AS(pool_tag, hit->tag);
    struct declared *function = array_entry(&declared, tag.function);
    if (!function)
        return;
    struct arguments arguments;
#pragma unroll
    for (int i = 0; i < 6; i++)
        arguments.values[i] = hit->site->arguments[i].size ? probe_argument(hit, registers, i) : 0;
    struct pool_key key = {hit->target.born, 0, hit->target.pid, function->allocator};
    struct pool *pool = NULL;
    if (tag.free) {
        if (!(key.address = evaluate(&function->object, &arguments)))
            return;
        pool = forget_object(key);
    }
    key.address = evaluate(&function->pool, &arguments);
    if (!pool && (key.address || tag.alloc))
        pool = lookup_or_insert(&pools, &key);
    if (pool && !pool->name[0])
        bpf_probe_read_user_str(pool->name, NAME_SIZE, evaluate(&function->name, &arguments));
    if (pool && tag.free)
        __sync_fetch_and_add(&pool->frees, 1);
    if (pool && tag.reset) {
        __sync_fetch_and_add(&pool->resets, 1);
        pool->live = pool->live_bytes = pool->untracked = 0;
    }
    if (tag.alloc) {
        u64 size = evaluate(&function->size, &arguments);
        struct call_key at = {probe_frame(hit, registers), hit->target.tid};
        struct pool_call call = {
            {key.address, size < LARGEST_OBJECT ? size : 0, 0, hit->target.time},
            function->allocator,
            function->has_free,
            hit->window_number};
        bpf_map_update_elem(&pool_calls, &at, &call, UPDATE_ANY);
    }
}

SEC("uprobe")
int count_pool_call(struct cpu_registers *registers)
{
    struct hit hit;
    if (!begin_probe(&hit, registers) || hit.phase != PHASE_OPEN)
        return 0;
    struct pool_tag tag = TAG_AS(pool_tag, hit.tag);
    if (tag.alloc || tag.free || tag.reset)
        begin_call(&hit, registers);
    if (tag.returns) {
        struct call_key at = {probe_frame(&hit, registers), hit.target.tid};
        u64 result =
            hit.site->returning ? RETURN_VALUE(registers) : probe_argument(&hit, registers, 0);
        struct pool_call *call = bpf_map_lookup_elem(&pool_calls, &at);
        if (call && call->window_number == hit.window_number)
            finish_allocation(&hit, call, result);
        if (call)
            bpf_map_delete_elem(&pool_calls, &at);
    }
    end_probe(&hit, PROFILE_COUNT);
    return 0;
}

CALLBACK long drop_if_orphaned(void *map, struct pool_key *key, void *object, void *unused)
{
    struct process *process = bpf_map_lookup_elem(&processes, &key->pid);
    if (!process || process->born != key->born || !bpf_map_lookup_elem(&window_slots, &key->pid))
        bpf_map_delete_elem(map, key);
    return 0;
}

/* Forgets the objects of programs that have ended. */
SEC("raw_tp")
int sweep_objects(struct raw_arguments *arguments)
{
    bpf_for_each_map_elem(&pool_objects, drop_if_orphaned, NULL, 0);
    return 0;
}
