/* Recognises x86-64's prologues and epilogues, where a frame pointer is still the caller's. */
#pragma once

#include "unwind/walk.h"

enum {
    OPCODE_POP_FP = 0x5d,
    OPCODE_RETURN_AND_POP = 0xc2,
    OPCODE_RETURN = 0xc3,
    OPCODE_LEAVE = 0xc9,
    OPCODE_CALL = 0xe8,
    OPCODE_JUMP = 0xe9,
    OPCODE_SHORT_JUMP = 0xeb,
    OPCODES_STACK_PROBE = 0x248489, /* `mov %eax, disp32(%rsp)`, 7 bytes long */
};

/* `push %rbp; mov %rsp, %rbp`, in both encodings. */
INLINE bool is_prologue(u32 code)
{
    return code == 0xe5894855 || code == 0xec8b4855;
}

/* A stub passes a call on to a function that lies elsewhere. */
INLINE bool is_prologue_or_stub(u64 code)
{
    u8 opcode = code;
    return is_prologue(code) || opcode == OPCODE_CALL || opcode == OPCODE_JUMP;
}

/* Where an interrupted function has not yet made its frame, or has left it, the frame pointer is
 * the caller's. Returns how many words the return address then ends above sp, and otherwise 0. */
VERIFIED_ONCE int words_without_frame(struct walk *walk)
{
    u64 word = 0;
    if (!walk || !read_word(walk->pc - 1, &word))
        return 0;
    u8 before = word, opcode = word >> 8;
    if (is_prologue(word))
        return 2;
    if (is_prologue(word >> 8) || opcode == OPCODE_RETURN || opcode == OPCODE_RETURN_AND_POP)
        return 1;
    if ((word >> 8 & 0xffffff) == OPCODES_STACK_PROBE)
        return read_word(walk->pc + 7, &word) && is_prologue(word);
    /* The byte before may be an operand. It was not if the frame pointer lies just below sp. */
    if (before == OPCODE_LEAVE || before == OPCODE_POP_FP)
        return read_word(walk->registers[REGISTER_SP] - 8, &word) &&
               word == walk->registers[REGISTER_FP];
    /* A function may start with a jump over the room for a breakpoint. */
    return opcode == OPCODE_SHORT_JUMP && read_word(walk->pc + 2 + (u8)(word >> 16), &word) &&
           is_prologue(word);
}
