/* Turns a BEAM's code addresses and atoms into frames, from the VM's own tables. */
#pragma once

#include "include/uprobe.h"

#define ATOM_BYTES 128

/* From erts/emulator/beam: erl_term.h, index.h, atom.h, code_ix.h and beam_ranges.c. */
#define IS_ATOM(term) (((term)&0x3f) == 0xb)
#define ATOM_SEGMENTS 0x78
#define ATOM_LENGTH 0x18
#define ATOM_TEXT 0x20
#define CODE_INFO_MFA 0x10
#define RANGE_TABLE_BYTES 32
#define RANGE_BYTES 16

enum beam_constant {
    BEAM_UNCOLLECTED = 1, /* a frame that is no function */
    FIRST_BEAM_NAME = 16,
    BEAM_LAYOUTS = 16,
    NO_ARITY = 0x100,
};
EXPORT(enum, beam_constant);

/* Offsets in a process, unless it says otherwise. */
struct beam_layout {
    u64 frame_module;
    u64 atom_table; /* an ELF address, like the next four */
    u64 code_index;
    u64 module_ranges;
    u64 dirty_counters;
    u64 process_limit;      /* 0 if a pid holds its number as it is printed */
    u64 scheduler_counters; /* in a scheduler's data */
    u64 functions;          /* in a module's header */
    u64 registration, htop, stop, flags, heap, hend, abandoned_heap, heap_sz, instruction;
    u64 initial_call, gen_gcs, high_water, old_hend, old_heap, binaries, mbuf_sz, state, scheduler;
};
MAP(beam_layouts, MAP_ARRAY, u32, struct beam_layout, BEAM_LAYOUTS, 0);

struct beam_name {
    u64 module[ATOM_BYTES / 8];
    u64 function[ATOM_BYTES / 8];
    u64 arity; /* NO_ARITY for a registered name, which is in both places */
};
MAP(beam_names, MAP_HASH, u64, struct beam_name, 32768, NO_PREALLOC);

/* Keys of `beam_names`, by atoms or by address. */
WORD_CACHE(beam_frames);
#define NOT_CACHED (~0ull)

struct beam_code {
    struct beam_layout layout;
    u64 bias;
    u64 born;    /* of the VM */
    u64 version; /* of its code */
    u64 ranges;
    u64 range_count;
    /* A search for the last entry that starts at or before `pc` */
    u64 pc, entries, stride, count;
    struct beam_name name;
};

INLINE bool read_atom(struct beam_code *code, u64 atom, u64 *text)
{
    u64 segments = word_at(code->bias + code->layout.atom_table + ATOM_SEGMENTS);
    u64 entry = word_at(word_at(segments + (atom >> 16) * 8) + (atom >> 6) % 1024 * 8);
    u64 length = (u16)word_at(entry + ATOM_LENGTH), start = word_at(entry + ATOM_TEXT);
    OPAQUE(length);
    if (length > ATOM_BYTES)
        length = ATOM_BYTES;
    return IS_ATOM(atom) && start && !bpf_probe_read_user(text, length, start);
}

/* A key of beam_names, or 0. */
VERIFIED_ONCE u64 beam_name_of(struct beam_code *code, u64 module, u64 function, u64 arity)
{
    if (!code)
        return 0;
    u64 key = mix(mix(mix(code->born, module), function), arity) | 1;
    u64 hash = cache_get(&beam_frames, key, NOT_CACHED);
    if (hash != NOT_CACHED)
        return hash;
    struct beam_name *name = &code->name;
    __builtin_memset(name, 0, sizeof(*name));
    if (!read_atom(code, module, name->module) || !read_atom(code, function, name->function))
        return 0;
    hash = name->arity = arity;
#pragma unroll
    for (int i = 0; i < ATOM_BYTES / 8; i++)
        hash = mix(mix(hash, name->module[i]), name->function[i]);
    hash = hash >> (64 - FRAME_ADDRESS_BITS) | FIRST_BEAM_NAME;
    struct beam_name *stored = lookup_or_insert(&beam_names, &hash);
    if (!stored)
        return 0;
    bpf_probe_read_kernel(stored, sizeof(*name), name);
    cache_put(&beam_frames, key, hash);
    return hash;
}

INLINE u64 beam_name_of_mfa(struct beam_code *code, u64 mfa)
{
    return beam_name_of(code, word_at(mfa), word_at(mfa + 8), (u8)word_at(mfa + 16));
}

VERIFIED_ONCE int halve_beam_search(struct beam_code *code)
{
    if (!code || code->count < 2)
        return 0;
    u64 half = code->count / 2;
    if (word_at(code->entries + half * code->stride) <= code->pc)
        code->entries += half * code->stride;
    code->count -= half;
    return 1;
}

/* Each entry's second word is its end. Returns the start of the one that holds `pc`, or 0. */
INLINE u64 search_beam_table(struct beam_code *code, u64 entries, u64 stride, u64 count)
{
    code->entries = entries;
    code->stride = stride;
    code->count = count;
    for (int i = 0; i < 24 && halve_beam_search(code); i++) {
    }
    u64 start = word_at(code->entries);
    return start <= code->pc && code->pc < word_at(code->entries + 8) ? start : 0;
}

/* The name of the function at this address, or 0 if it is in no module. */
VERIFIED_ONCE u64 beam_name_at(struct beam_code *code, u64 pc)
{
    if (!code)
        return 0;
    u64 key = mix(code->version, pc) | 1;
    u64 name = cache_get(&beam_frames, key, NOT_CACHED);
    if (name != NOT_CACHED)
        return name;
    code->pc = pc;
    name = 0;
    u64 header = search_beam_table(code, code->ranges, RANGE_BYTES, code->range_count);
    if (header) {
        u64 info = search_beam_table(code, header + code->layout.functions, 8, word_at(header));
        name = info ? beam_name_of_mfa(code, info + CODE_INFO_MFA) : 0;
    }
    cache_put(&beam_frames, key, name);
    return name;
}

/* Loading a module makes the next of three tables the active one. The time is part of the
 * version, because three loads may bring back the same table at the same address. */
INLINE void find_beam_modules(struct beam_code *code, u64 now)
{
    u64 index = (u32)word_at(code->bias + code->layout.code_index);
    u64 table = code->bias + code->layout.module_ranges + index * RANGE_TABLE_BYTES;
    code->ranges = word_at(table);
    code->range_count = word_at(table + 8);
    code->version =
        mix(mix(mix(mix(code->born, index), code->ranges), code->range_count), now >> 28);
}
