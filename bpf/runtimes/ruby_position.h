/* Corrects the line of a stack that a watchpoint took within one of Ruby's instructions. */
#pragma once

#include "unwind/unwinder.h"

/* The code of an instruction makes its first call within this many bytes. */
#define INSTRUCTION_REACH 128

struct ruby_position {
    struct walk *walk;
    u64 instruction; /* the ELF address of the code for the one that the frame's pc points at */
    u32 innermost;   /* one more than the index of the innermost Ruby frame */
    bool running;
};

CALLBACK long find_running_instruction(u32 index, struct ruby_position *of)
{
    u64 depth = index;
    OPAQUE(depth);
    if (depth >= MAX_FRAMES)
        return 1;
    u64 frame = of->walk->stack.frames[depth];
    if (frame >> 62 == FRAME_INTERPRETED >> 6 && !of->innermost)
        of->innermost = index + 1;
    else if (frame >> FRAME_ADDRESS_BITS == of->walk->states[RUBY_WALKER].binary.module)
        of->running |= frame % (1ull << FRAME_ADDRESS_BITS) - of->instruction < INSTRUCTION_REACH;
    return 0;
}

/* Ruby 3.1 moves the pc past an instruction that calls no method only after it has run, so a
 * literal at the start of a line would get the line before. Returns the corrected stack's key. */
VERIFIED_ONCE u64 advance_late_position(struct walk *walk, u64 key)
{
    if (!walk || awaits_table(&walk->stack))
        return STACK_LOST;
    u64 frame = word_at(walk->interpreted.context + __builtin_offsetof(struct ruby_context, frame));
    u64 instruction = word_at(word_at(frame)) - walk->states[RUBY_WALKER].binary.bias;
    struct ruby_position of = {walk, instruction};
    bpf_loop(walk->stack.depth, find_running_instruction, &of, 0);
    u64 innermost = of.innermost - 1;
    OPAQUE(innermost);
    if (!of.running || innermost >= MAX_FRAMES)
        return key;
    walk->hash = mix(walk->hash, ++walk->stack.frames[innermost]);
    return send_stack(walk);
}
