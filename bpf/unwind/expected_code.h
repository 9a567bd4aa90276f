/* Makes a layout in the kernel, for a command that runs ahead of the collector.
 *
 * A deferred walk has only a copy of one stack. It cannot read an interpreter's frames, or follow a
 * runtime to another stack. So the collector lists in advance the code that a command will map, and
 * a walk that meets an unknown mapping looks for that code in the process's memory map. */
#pragma once

#include "unwind/walker.h"
#include "include/memory_map.h"

/* False unless the run starts a command. */
SETTING bool has_expected_code = true;

#define MAX_MAP_STEPS 4096
#define MAX_MADE_LAYOUTS 256
enum layout_ids {
    FIRST_MADE_LAYOUT = 1u << 31 /* above the collector's own */
};
EXPORT(enum, layout_ids);

/* An executable segment whose table is loaded. */
struct expected_segment {
    u64 address; /* the ELF address of its first page */
    u32 module;
    u32 walker; /* its id plus 1, if the segment is a runtime's */
};
MAP(expected_segments, MAP_HASH, struct mapping_source, struct expected_segment, 1024, NO_PREALLOC);

/* The id of the next layout to be made, or 0 while no code is expected. */
GLOBAL(u32, next_made_layout);
/* By a hash of their mappings. The collector deletes them. */
MAP(made_layouts, MAP_HASH, u64, u32, MAX_MADE_LAYOUTS, 0);

struct layout_draft {
    struct map_cursor cursor;
    struct runtime_set runtimes;
    u64 count;
    u64 hash;
    bool has_pc;
};

/* No walk is under way, so its windows are free. */
#define DRAFT(walk) OVERLAY(struct layout_draft, (walk)->codes.words)
#define DRAFT_CHUNK(walk) OVERLAY(struct layout_chunk, (walk)->values.words)

CALLBACK long clear_draft_mapping(u32 index, struct walk **walk)
{
    u64 at = index;
    OPAQUE(at);
    DRAFT_CHUNK(*walk)->mappings[at % CHUNK_MAPPINGS] =
        (struct mapping){.start = 1ull << ADDRESS_BITS, .end = 1ull << ADDRESS_BITS};
    return 0;
}

CALLBACK long add_expected_mapping(u32 index, struct walk **walk)
{
    struct layout_draft *draft = DRAFT(*walk);
    struct map_cursor *cursor = &draft->cursor;
    int step = step_through_map(cursor);
    if (step == MAP_STEP_OVER)
        return 1;
    if (step != MAP_STEP_FOUND || !(cursor->flags & VM_EXEC))
        return 0;
    struct mapping_source source = cursor->source;
    struct expected_segment *segment = bpf_map_lookup_elem(&expected_segments, &source);
    if (!segment)
        return 0;

    u64 bias = cursor->start - segment->address, at = draft->count;
    u64 walker = (u64)segment->walker - 1, walkers = 0;
    OPAQUE(walker);
    if (walker < MAX_WALKERS) {
        draft->runtimes.binaries[walker] = (struct runtime_binary){bias, segment->module};
        draft->runtimes.walkers |= walkers = BIT(walker);
    }
    /* A chunk holds the first few, and walks through the rest are deferred. */
    OPAQUE(at);
    if (at < CHUNK_MAPPINGS) {
        DRAFT_CHUNK(*walk)->mappings[at] = (struct mapping){
            cursor->start, cursor->end, bias, segment->module, MAPPING_TABLE, .walkers = walkers};
        draft->count = at + 1;
        if ((*walk)->pc - cursor->start < cursor->end - cursor->start)
            draft->has_pc = true;
    }
    draft->hash =
        mix(mix(mix(mix(draft->hash, cursor->start), cursor->end), bias), segment->module);
    return 0;
}

/* The entry is blank for a moment, but nobody has its id yet. */
INLINE bool insert_copy(void *map, const void *key, const void *value, u32 size)
{
    void *entry = reset_entry(map, key);
    return entry && !bpf_probe_read_kernel(entry, size, value);
}

INLINE bool upload_draft(struct walk *walk, const struct part_key *key)
{
    const struct runtime_set *runtimes = &DRAFT(walk)->runtimes;
    return insert_copy(&layouts, key, DRAFT_CHUNK(walk), sizeof(struct layout_chunk)) &&
           (!runtimes->walkers ||
            insert_copy(&layout_runtimes, &key->owner, runtimes, sizeof(*runtimes)));
}

/* Its id, or 0 if there is no room. */
VERIFIED_ONCE u32 publish_draft(struct walk *walk)
{
    if (!walk)
        return 0;
    u64 hash = DRAFT(walk)->hash;
    u32 *known = bpf_map_lookup_elem(&made_layouts, &hash);
    if (known)
        return *known;
    struct part_key key = {__sync_fetch_and_add(&next_made_layout, 2)};
    if (key.owner < FIRST_MADE_LAYOUT)
        return 0;
    key.owner += DRAFT(walk)->runtimes.walkers != 0;
    if (upload_draft(walk, &key) &&
        !bpf_map_update_elem(&made_layouts, &hash, &key.owner, UPDATE_NOEXIST))
        return key.owner;
    bpf_map_delete_elem(&layouts, &key);
    bpf_map_delete_elem(&layout_runtimes, &key.owner);
    /* Another thread may just have made the same. */
    known = bpf_map_lookup_elem(&made_layouts, &hash);
    return known ? *known : 0;
}

/* For a walk that has met an unknown mapping. True if it now has a better layout. */
VERIFIED_ONCE int take_expected_layout(struct walk *walk)
{
    if (!walk || next_made_layout < FIRST_MADE_LAYOUT)
        return false;
    struct layout_draft *draft = DRAFT(walk);
    start_cursor(&draft->cursor, thread_mm(), 0);
    draft->runtimes.walkers = draft->count = draft->has_pc = 0;
    draft->hash = 1;
    struct walk *context = walk;
    bpf_loop(CHUNK_MAPPINGS, clear_draft_mapping, &context, 0);
    bpf_loop(MAX_MAP_STEPS, add_expected_mapping, &context, 0);

    bool adds_runtime = draft->runtimes.walkers && !(walk->layout & 1);
    u32 layout = draft->has_pc || adds_runtime ? publish_draft(walk) : 0;
    if (!layout)
        return false;
    walk->layout = layout;
    return true;
}
