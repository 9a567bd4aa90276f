/* Tells which method each of a JVM's frames is in, at the moment of the sample.
 *
 * HotSpot frees compiled code and puts other code at its address, so an address cannot be named
 * later. Each compiled method has a compile id that no other gets. The frame becomes the key of
 * that method, whose name is sent on first sight like an interpreter's code. */
#pragma once

#include "unwind/interpreted.h"

/* Marks a frame whose code has been identified: see records.h. */
enum jvm_frame {
    JVM_CODE_BIT = 47
};
EXPORT(enum, jvm_frame);
#define FRAME_JIT_CODE (1ull << JVM_CODE_BIT)

#define MAX_CODE_HEAPS 3
#define MAX_HOPS 64
#define FREE_SEGMENT 0xff
#define MAX_BLOB_NAME 96
/* The first eight bytes of the names that the blobs of methods have. */
#define COMPILED_METHOD 0x00646f6874656d6eull /* "nmethod" */
#define NATIVE_WRAPPER 0x6e2065766974616eull  /* "native nmethod" */

struct code_heap {
    u64 start;
    u64 size;
    u64 segment_map;
    u64 segment_bits;
};

/* ebpfprof/runtimes/hotspot/worker.py says which field of the JVM each offset is. */
struct jvm {
    u64 as_of; /* it does not hold for a process that was born later */
    struct code_heap heaps[MAX_CODE_HEAPS];
    u16 block_size, blob_name, compile_id, method, const_method, constants, name_index;
    u16 pool_size, pool_holder, class_name, symbol_length, symbol_body;
    bool frame_pointers;
    /* Where those two names are, once seen: their page may not stay resident. */
    u64 compiled_method, native_wrapper;
};
MAP(jvms, MAP_HASH, u32, struct jvm, 4096, NO_PREALLOC);

INLINE struct jvm *jvm_of(const struct walk *walk)
{
    u32 pid = walk->stack.pid;
    struct jvm *jvm = bpf_map_lookup_elem(&jvms, &pid);
    return jvm && jvm->as_of > walk->born ? jvm : NULL;
}

/* 0 if there is none. A segment's byte in the map says how far back its block's first is. */
VERIFIED_ONCE u64 blob_in_heap(const struct code_heap *heap, u64 pc, u64 block_size)
{
    if (!heap || pc - heap->start >= heap->size)
        return 0;
    u64 segment = (pc - heap->start) >> heap->segment_bits;
    for (int i = 0; i < MAX_HOPS; i++) {
        u8 hop;
        if (read_memory(&hop, 1, heap->segment_map + segment) || hop == FREE_SEGMENT)
            return 0;
        if (!hop)
            return heap->start + (segment << heap->segment_bits) + block_size;
        segment -= hop;
    }
    return 0;
}

VERIFIED_ONCE int send_symbol(struct walk *walk, const struct jvm *jvm, enum code_part_kind kind,
                              u64 symbol)
{
    if (!jvm)
        return false;
    struct span text = {symbol + jvm->symbol_body, (u16)word_at(symbol + jvm->symbol_length)};
    return text.size && send_part(walk, kind, &text);
}

/* Its class goes in place of a file. */
INLINE bool send_method(struct walk *walk, const struct jvm *jvm, u64 blob)
{
    u64 method = word_at(word_at(blob + jvm->method) + jvm->const_method);
    u64 pool = word_at(method + jvm->constants);
    u16 index = word_at(method + jvm->name_index);
    return send_symbol(walk, jvm, PART_FILE,
                       word_at(word_at(pool + jvm->pool_holder) + jvm->class_name)) &&
           send_symbol(walk, jvm, PART_NAME, word_at(pool + jvm->pool_size + 8 * index));
}

VERIFIED_ONCE int send_blob_name(struct walk *walk, u64 name)
{
    u64 start = word_at(name);
    if (!walk || !start || start == COMPILED_METHOD || start == NATIVE_WRAPPER)
        return false;
    /* It ends with a null, and the next page may not be resident. */
    struct span text = {name, MAX_BLOB_NAME};
    if (!word_at(name + MAX_BLOB_NAME - 8))
        text.size = PAGE_SIZE - name % PAGE_SIZE;
    return send_part(walk, PART_NAME, &text);
}

struct naming {
    struct walk *walk;
    struct jvm *jvm;
};

CALLBACK long name_jvm_frame(u32 index, struct naming *naming)
{
    struct walk *walk = naming->walk;
    struct jvm *jvm = naming->jvm;
    u64 pc = *frame_at(walk, index), blob = 0;
    if (pc >= FRAME_JIT_CODE)
        return 0;
#pragma unroll
    for (int i = 0; i < MAX_CODE_HEAPS; i++)
        blob |= blob_in_heap(&jvm->heaps[i], pc, jvm->block_size);
    u64 name = blob ? word_at(blob + jvm->blob_name) : 0;
    if (!name)
        return 0;
    if (name != jvm->compiled_method && name != jvm->native_wrapper) {
        u64 text = word_at(name);
        if (text == COMPILED_METHOD)
            jvm->compiled_method = name;
        else if (text == NATIVE_WRAPPER)
            jvm->native_wrapper = name;
    }

    bool compiled = name == jvm->compiled_method;
    bool is_method = compiled || name == jvm->native_wrapper;
    u64 identity = is_method ? (u32)word_at(blob + jvm->compile_id) : name;
    bool known = identity && !is_new_code(walk, blob, identity, 0);
    if (!known && identity &&
        (known = is_method ? send_method(walk, jvm, blob) : send_blob_name(walk, name)))
        remember_code(walk);
    if (known) {
        *frame_at(walk, index) = FRAME_JIT_CODE | walk->code.key >> CODE_SHIFT;
        walk->hash = mix(walk->hash, walk->code.key);
    }
    if (!compiled || jvm->frame_pointers)
        return 0;
    /* The register may still hold the pointer of an outer frame, which would skip callers. */
    walk->stack.depth = index + 1;
    end_walk(walk, UNWIND_BAD_FRAME_POINTER);
    return 1;
}

VERIFIED_ONCE int name_jvm_frames(struct walk *walk)
{
    struct naming naming = {walk, walk ? jvm_of(walk) : NULL};
    if (naming.jvm)
        bpf_loop(walk->stack.depth, name_jvm_frame, &naming, 0);
    return 0;
}

INLINE void finish_hotspot(struct walk *walk)
{
    /* Code without tables is left by its frame pointer, or ends the walk. */
    if (walk->guessed || walk->stack.ending == UNWIND_NO_UNWIND_INFO)
        name_jvm_frames(walk);
}

DEFINE_WALKER(hotspot, 2, .finish = finish_hotspot);
