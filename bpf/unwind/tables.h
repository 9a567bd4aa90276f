/* From a pc to its frame and unwind rule. The collector fills the layouts and the tables. */
#pragma once

#include "include/cache.h"
#include "include/records.h"

/* Equal to `RuleKind`, `Saved` and `RULE` in ebpfprof/common/unwind_rules.py, which explains them.
 */
enum rule_kind {
    RULE_NONE,
    RULE_CFA,
    RULE_PLT,
    RULE_SIGNAL,
    RULE_ROOT,
    RULE_UNSUPPORTED,
    RULE_INDEXED,
    RULE_MOVABLE_STACK,
    RULE_BEFORE_ROOT,
};

enum saved {
    SAVED_SAME,
    SAVED_UNKNOWN,
    SAVED_AT_CFA,
    SAVED_AT_REGISTER = 0x40,
    SAVED_IN_REGISTER = 0x80,
};
#define SAVED_REGISTER_MASK 0x3f

struct rule {
    s32 cfa_offset;
    s32 cfa_addend;
    s32 fp_offset;
    s32 base_offset;
    s16 ra_offset;
    u8 kind;
    u8 cfa_register;
    u8 derefs;
    u8 ra_saved;
    u8 fp_saved;
    u8 base_saved;
};

enum mapping_state {
    MAPPING_TABLE,     /* its module's table is loaded */
    MAPPING_NO_TABLE,  /* its file could not be read */
    MAPPING_ANONYMOUS, /* it has no file */
    MAPPING_PENDING,   /* its table is not loaded yet */
};

struct mapping {
    u64 start;
    u64 end;
    u64 bias; /* a pc minus this is its ELF address */
    u32 module;
    u8 state;
    bool unsettled; /* replaced a moment ago and likely to be again: only a replay trusts it */
    u16 walkers;    /* the bit of the walker whose code this is: see walker.h */
};

/* A layout lists the executable mappings of an address space in order, in chunks that are padded
 * with empty mappings above all addresses. It never changes: a new list gets a new id. */
#define CHUNK_MAPPINGS 64
#define MAX_CHUNKS 1024 /* enough for the kernel's default of vm.max_map_count */

struct layout_chunk {
    struct mapping mappings[CHUNK_MAPPINGS];
};

/* A module's rows form a B-tree whose root is page 0. Pages are entries of one hash map, so memory
 * follows use, and no update waits for RCU as one of a map of maps does. */
#define PAGE_ROWS 512
#define PAGE_RULES 128
#define MAX_HEIGHT 3
enum table_pages {
    FIRST_RULE_PAGE = 0x10000
};

struct row_page {
    u32 pcs[PAGE_ROWS];    /* padded with all ones */
    u16 values[PAGE_ROWS]; /* rule indexes in a leaf, page numbers above */
    u64 origin;            /* in the root: the ELF address of pc 0 */
    u64 height;            /* 0 in a leaf */
};

union table_page {
    struct row_page rows;
    struct rule rules[PAGE_RULES];
};

struct part_key {
    u32 owner;
    u32 part;
};

MAP(layouts, MAP_HASH, struct part_key, struct layout_chunk, 32768, NO_PREALLOC);
MAP(tables, MAP_HASH, struct part_key, union table_page, 65536, NO_PREALLOC);

/* All that the unwinder needs to know of one pc. */
union site {
    struct {
        u64 frame;
        struct rule rule;
        u64 walkers; /* of its mapping */
    };
    u64 words[5];
};

/* Return addresses repeat, and a hit here costs one cache line where the search costs a dozen.
 * There is no lock: `check` covers the key and the value, so a torn entry reads as a miss. */
#define CACHED_SITES 16384

struct cached_site {
    union site site;
    u64 check;
    u64 padding[2];
};
/* Mappable only so that its entries are aligned to cache lines. */
MAP(site_cache, MAP_ARRAY, u32, struct cached_site, CACHED_SITES, MMAPABLE);

EXPORT(enum, rule_kind);
EXPORT(enum, saved);
EXPORT(enum, table_pages);
EXPORT(enum, mapping_state);

INLINE u64 site_check(u64 key, const union site *site)
{
    u64 half = mix(key ^ site->words[0], site->words[1] * 3 + site->words[4]);
    return mix(half ^ site->words[2], site->words[3] * 5);
}

/* `step` if `key <= wanted`, else 0, for values under 2^63. With a branch here the verifier would
 * explore every path through a binary search. Newer verifiers also take a mask of all ones or none
 * for a branch. */
INLINE u64 step_if_not_above(u64 key, u64 wanted, u64 step)
{
    u64 taken = key - wanted - 1;
    OPAQUE(taken);
    taken >>= 63;
    OPAQUE(taken);
    step *= taken;
    /* Or the compiler adds the steps with OR, over which the verifier of 6.1 forgets bounds. */
    OPAQUE(step);
    return step;
}

/* The number of the last chunk that starts at or below `pc`. */
VERIFIED_ONCE u32 find_chunk(u32 layout, u64 pc)
{
    u32 found = 0;
    for (u32 step = MAX_CHUNKS / 2; step; step /= 2) {
        struct part_key key = {layout, found + step};
        struct layout_chunk *chunk = bpf_map_lookup_elem(&layouts, &key);
        if (chunk)
            found += step_if_not_above(chunk->mappings[0].start, pc, step);
    }
    return found;
}

INLINE struct mapping *find_mapping(u32 layout, u64 pc)
{
    struct part_key key = {layout, 0};
    struct layout_chunk *chunk = bpf_map_lookup_elem(&layouts, &key);
    /* Most layouts are one chunk. */
    if (chunk && pc >= chunk->mappings[CHUNK_MAPPINGS - 1].end) {
        key.part = find_chunk(layout, pc);
        chunk = bpf_map_lookup_elem(&layouts, &key);
    }
    if (!chunk)
        return NULL;
    u64 index = 0;
#pragma unroll
    for (u64 step = CHUNK_MAPPINGS / 2; step; step /= 2)
        index += step_if_not_above(chunk->mappings[index + step].start, pc, step);
    struct mapping *mapping = &chunk->mappings[index];
    return mapping->start <= pc && pc < mapping->end ? mapping : NULL;
}

/* The index of the rule at an ELF address; 0, the empty rule, if no row covers it. */
VERIFIED_ONCE int find_rule_index(u32 module, u64 address)
{
    struct part_key key = {module, 0};
    for (int level = 0; level < MAX_HEIGHT; level++) {
        struct row_page *page = bpf_map_lookup_elem(&tables, &key);
        if (!page)
            return 0;
        if (level == 0)
            address -= page->origin;
        if (address >= 0xffffffff || address < page->pcs[0])
            return 0;
        u64 index = 0;
#pragma unroll
        for (u64 step = PAGE_ROWS / 2; step; step /= 2)
            index += step_if_not_above(page->pcs[index + step], address, step);
        key.part = page->values[index];
        if (!page->height)
            return key.part;
    }
    return 0;
}

enum lookup {
    SITE_FOUND,
    SITE_FOUND_FOR_NOW,
    SITE_PENDING,
    SITE_UNMAPPED
};

VERIFIED_ONCE int search_site(u32 layout, u64 pc, bool replaying, union site *site)
{
    struct mapping *mapping = pc >> 48 ? NULL : find_mapping(layout, pc);
    if (!site || !mapping)
        return SITE_UNMAPPED;
    if (mapping->state == MAPPING_PENDING || (mapping->unsettled && !replaying))
        return SITE_PENDING;

    *site = (union site){.frame = pc, .walkers = mapping->walkers};
    u64 address = (pc - mapping->bias) & ((1ull << FRAME_ADDRESS_BITS) - 1);
    if (mapping->state != MAPPING_ANONYMOUS)
        site->frame = (u64)mapping->module << FRAME_ADDRESS_BITS | address;
    if (mapping->state == MAPPING_TABLE) {
        u32 index = find_rule_index(mapping->module, address);
        struct part_key key = {mapping->module, FIRST_RULE_PAGE + index / PAGE_RULES};
        union table_page *page = bpf_map_lookup_elem(&tables, &key);
        if (page)
            site->rule = page->rules[index % PAGE_RULES];
    }
    return mapping->unsettled ? SITE_FOUND_FOR_NOW : SITE_FOUND;
}

INLINE enum lookup find_site(u32 layout, u64 pc, bool replaying, union site *site)
{
    u64 key = mix(mix(layout, 1), pc);
    struct cached_site *cached = array_entry(&site_cache, (key >> 32) % CACHED_SITES);
    if (!cached)
        return SITE_UNMAPPED;
        /* Volatile, so that the words that are checked are the words that are used. */
#pragma unroll
    for (int i = 0; i < 5; i++)
        site->words[i] = ((volatile u64 *)cached->site.words)[i];
    if (cached->check == site_check(key, site))
        return SITE_FOUND;

    enum lookup result = search_site(layout, pc, replaying, site);
    if (result == SITE_FOUND) {
        cached->site = *site;
        cached->check = site_check(key, site);
    }
    return result;
}
