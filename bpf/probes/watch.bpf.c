/* Hardware watchpoints on a runtime's allocator, or on the length of a container that grows. Each
 * hit tells which object is being made, with its stack, and which entry the container got last. */
#include "unwind/running_thread.h"
#include "unwind/unwinder.h"
#include "runtimes/ruby_position.h"

#define MAX_WATCHPOINTS 2
#define MAX_ORIGINS 4

/* Equal to `Trigger` in ebpfprof/common/watchpoints.py, which describes them. */
enum trigger {
    TRIGGER_LENGTH,
    TRIGGER_POOL,
    TRIGGER_NEXT_FREE,
    TRIGGER_LINKED_LIST,
    TRIGGER_ARRAY,
};

enum birth {
    NO_BIRTH,
    UNKNOWN_BIRTH
};

/* The members of `struct pool_header` in CPython's obmalloc. */
enum {
    POOL_FREE_BLOCK = 8,
    POOL_NEXT = 16
};
#define STRING_HASH 24

/* These two have the members of their namesakes in ebpfprof/common/watchpoints.py. */
struct watchpoint {
    u64 trigger;
    u64 address;
    u64 source;
    u64 late_position;
};

struct tail {
    u64 table;
    u64 count;
    u64 count_in_table;
    u64 first;
    u64 stride;
    u64 value;
    u64 tag;
};

enum tag {
    TAG_COUNT,
    TAG_HASH,
    TAG_STRING_HASH
};

struct watch {
    u64 window;
    s64 hits_left;
    s64 walk_ns_left;
    u64 origins[MAX_ORIGINS]; /* only their hits get a stack, unless the first is 0 */
    struct watchpoint points[MAX_WATCHPOINTS];
    struct tail tail;
    u64 previous[MAX_WATCHPOINTS]; /* the watched words, as the last hits left them */
};
MAP(watches, MAP_HASH, u32, struct watch, 64, 0);

struct watch_hit {
    u64 window;
    u64 time;
    u64 cost;
    u64 stack;
    u64 origin; /* the instruction and the depth of the stack, which are alike for one line */
    s64 word;   /* the new object's address, an `enum birth`, or the container's length */
    s64 tag;
    s64 value;
    s64 key;
};
EXPORT(struct, watch_hit);
RING(watch_hits, 1 << 19);

/* The kernel runs no perf event program inside another, so one for each CPU is enough. */
struct watch_scratch {
    struct target target;
    struct watch_hit hit;
    bool late_position;
    struct walk walk;
};
MAP(watch_scratch, MAP_PERCPU_ARRAY, u32, struct watch_scratch, 1, 0);
BODY_SLOT(walk_watch);

/* The kernel counts a hit against the event's limit only if the program returns this. */
#define COUNTED 1

/* A watchpoint for reads is on its word's top byte, so that reading the others does not trap. */
INLINE u64 word_of_hit(const struct watchpoint *point, u64 *previous)
{
    u64 before = *previous, word = 0, block;
    read_memory(&word, ADDRESS_BITS / 8, point->source);
    switch (point->trigger) {
    case TRIGGER_POOL:
        /* An empty list of pools points to itself. */
        block = word + POOL_NEXT == point->source ? 0 : word_at(word + POOL_FREE_BLOCK);
        if (block)
            return block;
        /* A hit on the list itself follows when the new pool is put on it. */
        return point->address == point->source ? NO_BIRTH : UNKNOWN_BIRTH;
    case TRIGGER_LINKED_LIST:
        *previous = word;
        return before;
    case TRIGGER_ARRAY:
        *previous = word = (u32)word_at(point->address);
        return word < before ? word_at(point->source + 8 * word) : NO_BIRTH;
    default:
        return word;
    }
}

INLINE void read_newest_entry(const struct tail *tail, struct watch_hit *hit)
{
    u64 table = word_at(tail->table);
    u64 count = word_at(tail->count + (tail->count_in_table ? table : 0));
    u64 entry = table + tail->first + (count - 1) * tail->stride;
    hit->value = word_at(entry + tail->value);
    hit->key = tail->value ? word_at(entry + tail->value - 8) : 0;
    hit->tag = tail->tag == TAG_COUNT  ? count
               : tail->tag == TAG_HASH ? word_at(entry)
                                       : word_at(hit->key + STRING_HASH);
}

INLINE bool wants_stack(const struct watch *watch, const struct watch_hit *hit)
{
    bool wanted = !watch->origins[0];
    for (int i = 0; i < MAX_ORIGINS; i++)
        wanted |= watch->origins[i] == hit->origin;
    return wanted && hit->word > UNKNOWN_BIRTH && watch->walk_ns_left > 0;
}

INLINE int send_hit(struct watch_hit *hit)
{
    hit->cost = bpf_ktime_get_ns() - hit->time;
    bpf_ringbuf_output(&watch_hits, hit, sizeof(*hit), wakeup_if_filling(&watch_hits));
    return COUNTED;
}

SEC("perf_event")
int on_watchpoint(struct bpf_perf_event_data *context)
{
    struct watch_scratch *scratch = array_entry(&watch_scratch, 0);
    if (!scratch || !find_target(&scratch->target))
        return COUNTED;
    struct watch *watch = bpf_map_lookup_elem(&watches, &scratch->target.pid);
    if (!watch || watch->hits_left <= 0)
        return COUNTED;
    if (--watch->hits_left <= 0)
        wake_collector();

    struct watch_hit *hit = &scratch->hit;
    *hit = (struct watch_hit){watch->window, scratch->target.time, .stack = STACK_LOST};
    /* The stacks of different threads begin at the same offset in a page. */
    hit->origin = PROGRAM_COUNTER(&context->registers) * PAGE_SIZE +
                  STACK_POINTER(&context->registers) % PAGE_SIZE;
    if (context->address - watch->points[0].address < sizeof(u64))
        hit->word = word_of_hit(&watch->points[0], &watch->previous[0]);
    else
        hit->word = word_of_hit(&watch->points[1], &watch->previous[1]);
    scratch->late_position = watch->points[0].late_position;
    if (watch->tail.stride)
        read_newest_entry(&watch->tail, hit);
    if (wants_stack(watch, hit))
        bpf_tail_call(context, &walk_watch_slot, 0);
    return send_hit(hit);
}

SEC("perf_event")
int walk_watch_body(struct bpf_perf_event_data *context)
{
    struct watch_scratch *scratch = array_entry(&watch_scratch, 0);
    if (!scratch)
        return COUNTED;
    scratch->hit.stack = capture_stack(&scratch->walk, &scratch->target, 0);
    if (scratch->late_position)
        scratch->hit.stack = advance_late_position(&scratch->walk, scratch->hit.stack);
    struct watch *watch = bpf_map_lookup_elem(&watches, &scratch->target.pid);
    if (watch)
        watch->walk_ns_left -= bpf_ktime_get_ns() - scratch->hit.time;
    return send_hit(&scratch->hit);
}
