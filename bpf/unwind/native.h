/* One step of a walk through native code: from a frame to its caller. */
#pragma once

#include "arch/x86_64_prologue.h"
#include "unwind/review.h"
#include "unwind/uprobed.h"

/* Follow frame pointers through code that has no unwind information. */
SETTING bool frame_pointer_fallback = true;

/* A frame pointer further than this above the stack pointer is taken for something else. */
#define MAX_FRAME_SIZE (8 << 20)

/* A register of the caller, as a walk keeps it. */
struct recovered {
    u64 value;
    bool known;
    bool spilled;
};

INLINE struct recovered recover(struct walk *walk, u8 number, u8 saved, s32 offset, u64 cfa)
{
    if (saved == SAVED_AT_CFA)
        return (struct recovered){cfa + offset, true, true};
    if (saved == SAVED_SAME)
        return (struct recovered){walk->registers[number], walk->known >> number & 1,
                                  walk->spilled >> number & 1};
    u64 value = 0;
    if (saved == SAVED_UNKNOWN || read_register(walk, saved & SAVED_REGISTER_MASK, &value))
        return (struct recovered){};
    return (struct recovered){value + offset, true, saved < SAVED_IN_REGISTER};
}

VERIFIED_ONCE int recover_registers(struct walk *walk, const struct rule *rule, u64 cfa)
{
    if (!walk || !rule)
        return 0;
    struct recovered fp = recover(walk, REGISTER_FP, rule->fp_saved, rule->fp_offset, cfa);
    struct recovered base = recover(walk, REGISTER_BASE, rule->base_saved, rule->base_offset, cfa);
    walk->registers[REGISTER_SP] = cfa;
    walk->registers[REGISTER_FP] = fp.value;
    walk->registers[REGISTER_BASE] = base.value;
    walk->known = BIT(REGISTER_SP) | fp.known << REGISTER_FP | base.known << REGISTER_BASE;
    walk->spilled = fp.spilled << REGISTER_FP | base.spilled << REGISTER_BASE;
    return 0;
}

/* `recover_registers` for nearly all frames: registers are left alone, or pushed. */
INLINE void recover_pushed_registers(struct walk *walk, const struct rule *rule, u64 cfa)
{
    u16 pushed = 0;
    if (rule->fp_saved == SAVED_AT_CFA) {
        walk->registers[REGISTER_FP] = cfa + rule->fp_offset;
        pushed = BIT(REGISTER_FP);
    }
    if (rule->base_saved == SAVED_AT_CFA) {
        walk->registers[REGISTER_BASE] = cfa + rule->base_offset;
        pushed |= BIT(REGISTER_BASE);
    }
    walk->registers[REGISTER_SP] = cfa;
    walk->known = (walk->known & TRACKED_REGISTERS) | pushed;
    walk->spilled |= pushed;
}

INLINE int return_through(struct walk *walk, u64 slot)
{
    if (!read_through_window(walk, slot, &walk->pc))
        return end_walk(walk, UNWIND_UNREADABLE_STACK);
    if (thread_source() == RUNNING_THREAD && walk->pc == walk->trampoline && walk->trampoline)
        walk->pc = displaced_return_address(slot);
    return WALK_ON;
}

/* For a stack that may have moved: `slot` holds the depth below its top, and the next word points
 * at its bounds. Without bounds, the depth is the stack pointer itself. 0 if it cannot be read. */
INLINE u64 moved_stack_pointer(u64 slot)
{
    u64 word = 0, top = 0;
    if (!read_word(slot + 8, &top) || (top && !read_word(top + 8, &top)) || !read_word(slot, &word))
        return 0;
    return top ? top - word : word;
}

/* The CFA need not rise, nor stay in the thread's stack: runtimes switch stacks. */
INLINE int follow_rule(struct walk *walk, const struct rule *rule)
{
    u64 cfa = walk->registers[REGISTER_SP];
    enum unwind_status problem;
    if (rule->cfa_register != REGISTER_SP &&
        (problem = read_register(walk, rule->cfa_register, &cfa)))
        return end_walk(walk, problem);
    if (rule->kind == RULE_INDEXED)
        cfa = walk->registers[REGISTER_SP] + cfa * sizeof(u64);
    cfa += rule->cfa_offset;
    if (rule->kind == RULE_MOVABLE_STACK && !(cfa = moved_stack_pointer(cfa)))
        return end_walk(walk, UNWIND_UNREADABLE_STACK);
    if (rule->derefs >= 1 && !read_word(cfa, &cfa))
        return end_walk(walk, UNWIND_UNREADABLE_STACK);
    if (rule->derefs >= 2 && !read_word(cfa, &cfa))
        return end_walk(walk, UNWIND_UNREADABLE_STACK);
    cfa += rule->kind == RULE_PLT ? plt_pushed_bytes(walk->pc, rule->cfa_addend) : rule->cfa_addend;

    u64 place = cfa;
    if (rule->ra_saved < SAVED_AT_CFA)
        return end_walk(walk, UNWIND_UNSUPPORTED_RULE);
    if (rule->ra_saved != SAVED_AT_CFA &&
        (problem = read_register(walk, rule->ra_saved & SAVED_REGISTER_MASK, &place)))
        return end_walk(walk, problem);
    place += rule->ra_offset;

    if ((rule->fp_saved | rule->base_saved) & ~SAVED_AT_CFA)
        recover_registers(walk, rule, cfa);
    else
        recover_pushed_registers(walk, rule, cfa);
    if (rule->ra_saved < SAVED_IN_REGISTER)
        return return_through(walk, place);
    walk->pc = place;
    return WALK_ON;
}

INLINE int follow_signal_frame(struct walk *walk)
{
    u64 pc_slot = locate_in_ucontext(walk->registers, walk->registers[REGISTER_SP]);
    u64 *sp = &walk->registers[REGISTER_SP];
    if (!read_word(pc_slot, &walk->pc) || !read_word(*sp, sp))
        return end_walk(walk, UNWIND_UNREADABLE_STACK);
    walk->known = BIT(REGISTER_COUNT) - 1;
    walk->spilled = walk->known & ~BIT(REGISTER_SP);
    walk->interrupted = true;
    return WALK_ON;
}

INLINE int guess_frame_pointer(struct walk *walk, enum unwind_status if_implausible, bool generated)
{
    u64 pc = walk->pc, fp = 0;
    if (read_register(walk, REGISTER_FP, &fp) || fp % 8)
        return end_walk(walk, if_implausible);
    if (generated && !fp)
        return end_walk(walk, AT_NULL_FRAME_POINTER);
    /* Generated code may call C on another stack, so a distant frame pointer may be right. */
    walk->leapt = fp - walk->registers[REGISTER_SP] > MAX_FRAME_SIZE;
    if (walk->leapt && !generated)
        return end_walk(walk, if_implausible);
    if (!read_through_window(walk, fp, &walk->registers[REGISTER_FP]))
        return end_walk(walk,
                        walk->leapt && !is_replay() ? if_implausible : UNWIND_UNREADABLE_STACK);
    walk->registers[REGISTER_SP] = fp + FRAME_RECORD_SIZE;
    walk->known = BIT(REGISTER_SP) | BIT(REGISTER_FP);
    walk->spilled = 0;
    if (return_through(walk, fp + sizeof(u64)) != WALK_ON)
        return WALK_OVER;
    if (!walk->leapt)
        note_guess(walk, pc);
    return WALK_ON;
}

INLINE int follow_generated_code(struct walk *walk)
{
    u64 words = was_interrupted(walk) ? words_without_frame(walk) : 0;
    if (!words)
        return guess_frame_pointer(walk, UNWIND_BAD_FRAME_POINTER, true);
    walk->known &= TRACKED_REGISTERS;
    walk->registers[REGISTER_SP] += words * sizeof(u64);
    return return_through(walk, walk->registers[REGISTER_SP] - sizeof(u64));
}

/* A collector that moves stacks frees the old one, which overwrites its last word. */
INLINE u8 after_wrong_guess(struct walk *walk)
{
    if (is_in_file(*latest_frame(walk)))
        return UNWIND_NO_UNWIND_INFO;
    return walk->registers[REGISTER_FP] ? (u8)UNWIND_BAD_FRAME_POINTER : AT_NULL_FRAME_POINTER;
}

/* Looks `pc` up, which sets `site`, and pushes its frame. */
INLINE int enter_frame(struct walk *walk)
{
    /* A call may be a function's last instruction, so its return address may be another's first. */
    u64 pc = walk->pc - !walk->interrupted;
    union site *site = &walk->site;
    enum lookup found = find_site(walk->layout, pc, is_replay(), site);
    if (found == SITE_PENDING)
        return end_walk(walk, UNWIND_TABLE_NOT_READY);
    if (found == SITE_UNMAPPED)
        return end_walk(walk, walk->guessed ? after_wrong_guess(walk) : UNWIND_UNKNOWN_MAPPING);

    if (walk->leapt && is_in_file(site->frame))
        return end_walk(walk, UNWIND_BAD_FRAME_POINTER);
    walk->leapt = false;

    /* No call precedes these: their names are at the return address itself. */
    if ((site->rule.kind == RULE_SIGNAL || site->rule.kind == RULE_BEFORE_ROOT) &&
        walk->stack.depth)
        site->frame += !walk->interrupted;
    if (!push_frame(walk, site->frame))
        return end_walk(walk, UNWIND_TOO_DEEP);
    /* An address outside any file means something in this process alone. */
    if (!is_in_file(site->frame))
        walk->hash = mix(walk->hash, walk->born);
    walk->last_sp = walk->registers[REGISTER_SP];
    walk->last_return = walk->interrupted ? 0 : walk->pc;
    walk->interrupted = false;
    return WALK_ON;
}

/* Moves to the caller of the frame that was just entered. */
INLINE int native_step(struct walk *walk)
{
    const union site *site = &walk->site;
    switch (site->rule.kind) {
    case RULE_CFA:
    case RULE_PLT:
    case RULE_INDEXED:
    case RULE_MOVABLE_STACK:
        return follow_rule(walk, &site->rule);
    case RULE_SIGNAL:
        return follow_signal_frame(walk);
    case RULE_ROOT:
        return end_walk(walk, UNWIND_COMPLETE);
    case RULE_BEFORE_ROOT:
        return end_walk(walk, was_interrupted(walk) ? UNWIND_NO_UNWIND_INFO : UNWIND_COMPLETE);
    case RULE_NONE:
        if (!frame_pointer_fallback)
            return end_walk(walk, UNWIND_NO_UNWIND_INFO);
        walk->guessed = true;
        forget_adjoining_guess(walk);
        if (!is_in_file(site->frame))
            return follow_generated_code(walk);
        return guess_frame_pointer(walk, UNWIND_NO_UNWIND_INFO, false);
    default:
        return end_walk(walk, UNWIND_UNSUPPORTED_RULE);
    }
}
