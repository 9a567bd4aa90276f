/* Steps out of the code that CPython generates, which has no tables and, in most versions, no frame
 * pointer. Each such frame is replaced by one that tells its kind, and folds away. */
#pragma once

#include "runtimes/cpython/anchors.h"

enum python_generated {
    PY_JIT_CODE,
    PY_PERF_TRAMPOLINE,
};
EXPORT(enum, python_generated);

/* A compiled trace starts a page with its entry code, which saves registers and calls the rest.
 * That goes on by jumps, so no more than one small frame lies below the entry's. */
#define PY_JIT_ENTRY_CODE_BYTES 128
#define PY_JIT_FRAME_WORDS 48
#define PY_LOOP_FRAME_BYTES 2048
#define PY_JIT_ENTRY_WITH_FP_BYTES 64

/* `push %rbp; mov %rsp, %rbp; call *%rcx; pop %rbp; ret`, and the same around `sub $8, %rsp`. */
#define TRAMPOLINE_WITH_FP 0xc35dd1ffe5894855
#define TRAMPOLINE_WITHOUT_FP 0x8348d1ff08ec8348

INLINE int return_from_generated(struct walk *walk, u64 kind, u64 slot, u64 saved_fp)
{
    if (!read_word(slot, &walk->pc))
        return false;
    *latest_frame(walk) = PY_CALLS(walk)->generated_frames + kind;
    walk->registers[REGISTER_SP] = slot + sizeof(u64);
    walk->known &= BIT(REGISTER_SP) | BIT(REGISTER_FP) | (kind != PY_JIT_CODE) << REGISTER_BASE;
    if (saved_fp) {
        walk->registers[REGISTER_FP] = saved_fp;
        walk->known |= BIT(REGISTER_FP);
        walk->spilled |= BIT(REGISTER_FP);
    }
    return true;
}

VERIFIED_ONCE int frame_pointer_is(struct walk *walk, u64 address)
{
    u64 fp = 0;
    return !read_register(walk, REGISTER_FP, &fp) && fp == address;
}

/* For an interrupted trampoline: the words that it has pushed plus 1, or 0 for other code. */
VERIFIED_ONCE int words_in_trampoline(struct walk *walk)
{
    u64 code = 0;
    for (u64 offset = 0; walk && offset <= 14; offset++) {
        if (!read_word(walk->pc - offset, &code))
            return 0;
        /* A build with CET has `endbr64` before it. */
        if (!offset && (u32)code == 0xfa1e0ff3 && !read_word(walk->pc + 4, &code))
            return 0;
        u64 last = code == TRAMPOLINE_WITH_FP ? 7 : 10;
        if (code == TRAMPOLINE_WITH_FP || code == TRAMPOLINE_WITHOUT_FP)
            return offset > last ? 0 : offset && offset < last ? 2 : 1;
    }
    return 0;
}

/* With `-X perf`, each call of the loop goes through a copy of a few instructions. */
VERIFIED_ONCE int leave_perf_trampoline(struct walk *walk)
{
    if (!walk)
        return false;
    u64 callee = *frame_at(walk, walk->stack.depth - 2);
    u64 words =
        was_interrupted(walk) ? words_in_trampoline(walk) : 2 * in_python_loop(walk, callee);
    u64 sp = walk->registers[REGISTER_SP];
    return words && return_from_generated(walk, PY_PERF_TRAMPOLINE, sp + (words - 1) * sizeof(u64),
                                          words == 2 && frame_pointer_is(walk, sp) ? sp : 0);
}

VERIFIED_ONCE int is_jit_entry(struct walk *walk, u64 address)
{
    if (!walk || address % PAGE_SIZE >= PY_JIT_ENTRY_CODE_BYTES)
        return false;
    const struct mapping *mapping = find_mapping(walk->layout, address);
    return mapping && mapping->state == MAPPING_ANONYMOUS;
}

#define JIT_RETURN(walk) ((walk)->scratch[0])

/* Looks for the return address into the loop. It must belong to a JIT's entry code: other
 * generated code, such as Numba's, is called through functions that would be skipped. */
CALLBACK long try_jit_return(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    u64 slot = walk->registers[REGISTER_SP] + index * 8, word = 0;
    if (!read_word(slot, &word))
        return 1;
    u64 module = PY_BINARY(walk).module << FRAME_ADDRESS_BITS;
    u64 address = word - PY_BINARY(walk).bias;
    if (address >> FRAME_ADDRESS_BITS || !in_python_loop(walk, module | address))
        return 0;
    word = walk->pc;
    if (index * 8 >= PY_CALLS(walk)->jit_entry_bytes)
        read_word(slot - PY_CALLS(walk)->jit_entry_bytes, &word);
    if (is_jit_entry(walk, word))
        JIT_RETURN(walk) = slot;
    return JIT_RETURN(walk) != 0;
}

/* Where the loop's frame pointer is saved, or 0 if it is still in its register. 3.13's entry code
 * pushes it first. In 3.14 that is left to each piece of code that needs the register. */
INLINE u64 saved_loop_fp(struct walk *walk, u64 slot)
{
    u64 entry_bytes = PY_CALLS(walk)->jit_entry_bytes, sp = walk->registers[REGISTER_SP], fp = 0;
    if (entry_bytes == PY_JIT_ENTRY_WITH_FP_BYTES)
        return slot > sp ? slot - sizeof(u64) : 0;
    u64 below = slot - entry_bytes - sizeof(u64);
    return below >= sp && read_word(below, &fp) && fp - slot < PY_LOOP_FRAME_BYTES ? below : 0;
}

VERIFIED_ONCE int leave_python_jit(struct walk *walk)
{
    if (!walk || !PY_CALLS(walk)->jit_entry_bytes)
        return false;
    struct walk *context = walk;
    JIT_RETURN(walk) = 0;
    bpf_loop(PY_JIT_FRAME_WORDS, try_jit_return, &context, 0);
    u64 slot = JIT_RETURN(walk);
    return slot && return_from_generated(walk, PY_JIT_CODE, slot, saved_loop_fp(walk, slot));
}

INLINE int leave_python_code(struct walk *walk)
{
    bool left =
        !is_in_file(walk->site.frame) && (leave_perf_trampoline(walk) || leave_python_jit(walk));
    return left ? WALK_ON : WALK_DECLINED;
}
