/* Reviews a walk where no table vouches for it, by searching the stack for return addresses.
 *
 * Code that keeps no frame pointer leaves an outer frame's in the register, and a walk that follows
 * it skips the frames in between. Their return addresses give that away.
 *
 * A coroutine's first function was never called, so a walk fails there much as it does in a damaged
 * stack. But no return address lies above it. */
#pragma once

#include "arch/x86_64_prologue.h"
#include "include/memory_map.h"
#include "unwind/thread_stack.h"

/* How much of the stack above a supposed root must be free of callers. */
#define CLEAR_ABOVE_ROOT (8 << 10)
/* Coroutines' stacks may lie just below a thread's, so only this much is surely its own, unless
 * the C library says more. */
#define THREAD_STACK_TOP (64 << 10)
/* A frame pointer that is further than this above the stack pointer is not believed. */
#define MAX_GUESSED_FRAME (64 << 10)
#define MAX_SKIPPED_FRAMES 16
/* Slots and rules read for all of a walk's guesses. A guess that needs more is not believed. */
#define MAX_REVIEW_STEPS 6144
#define MAX_FUNCTION_SIZE (64 << 10)
/* Of the code through which C enters a JIT compiler's. */
#define MAX_ENTRY_STUB_SIZE 1024
#define LOWEST_CODE (64 << 10)
/* A stack pointer that a suspended coroutine has saved lies within this much of its stack's top. */
#define SAVED_STACK_DEPTH (1 << 20)

/* Frames that were found to be roots. The search often ends in a page fault, which is slow. */
WORD_CACHE(known_roots);

/* Of a run of guesses only the last is kept, which leads back to code with tables. Within the run,
 * nothing tells a skipped frame from what earlier calls have left in a compiler's spill slots. */
INLINE void forget_adjoining_guess(struct walk *walk)
{
    u64 last = walk->guess_count - 1;
    OPAQUE(last);
    if (last < MAX_GUESSES && walk->guesses[last].fp + FRAME_RECORD_SIZE == walk->last_sp)
        walk->guess_count = last;
}

/* After a frame pointer was followed without a rule that says so. */
INLINE void note_guess(struct walk *walk, u64 pc)
{
    u64 count = walk->guess_count;
    OPAQUE(count);
    if (count >= MAX_GUESSES)
        return;
    u64 fp = walk->registers[REGISTER_SP] - FRAME_RECORD_SIZE;
    walk->guesses[count] = (struct guess){pc, walk->last_sp, fp, walk->pc, walk->stack.depth};
    walk->guess_count = count + 1;
}

INLINE bool may_be_code(u64 address)
{
    return address >= LOWEST_CODE && address < 1ull << (ADDRESS_BITS - 1);
}

enum {
    NOT_CODE = -1,
    RULE_PENDING = -2
};

/* The kind of the rule at `pc`, which is then in `walk->site`. */
INLINE int rule_kind_at(struct walk *walk, u64 pc)
{
    union site *site = &walk->site;
    walk->search.steps++;
    enum lookup found = search_site(walk->layout, pc, true, site);
    return found == SITE_UNMAPPED  ? NOT_CODE
           : found == SITE_PENDING ? RULE_PENDING
                                   : site->rule.kind;
}

/* A copy of a stack comes without the code. */
INLINE u64 call_before(u64 address)
{
    u64 code;
    if (is_replay() || !read_word(address - sizeof(code), &code))
        return UNSEEN_CALL;
    return decode_call(code, address);
}

/* Goes up by the tables, from the return address in `slot` to the frame that owns the frame
 * pointer. Returns the address in that frame's code, or 0 if the frames do not fit together. */
VERIFIED_ONCE u64 find_owner(struct walk *walk, u64 slot)
{
    for (int i = 0; walk && i < MAX_SKIPPED_FRAMES && slot < walk->search.guess.fp; i++) {
        struct rule *rule = &walk->site.rule;
        u64 *address = &walk->search.word;
        if (!read_word(slot, address) || rule_kind_at(walk, *address - 1) != RULE_CFA)
            return 0;
        if (rule->cfa_register != REGISTER_SP)
            return rule->cfa_register == REGISTER_FP ? *address : 0;
        slot += rule->cfa_offset;
    }
    return 0;
}

/* Whether a call from code without tables has entered the guessed frame's function, and that does
 * not begin by making a frame. */
INLINE bool calls_frameless(struct walk *walk, u64 callee)
{
    return walk->search.guess.pc - callee < PAGE_SIZE && read_word(callee, &walk->search.word) &&
           !is_prologue_or_stub(walk->search.word);
}

/* Locals that were never set hold the return addresses of earlier calls. So one counts only if its
 * call can have led to the guessed frame, and its frames are all still there. */
CALLBACK long find_skipped_caller(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    struct search *search = &walk->search;
    u64 slot = search->start + (u64)index * CALL_ALIGNMENT;
    if (++search->steps > MAX_REVIEW_STEPS) {
        search->found = true;
        return 1;
    }
    if (!read_through_window(walk, slot, &search->word) || !may_be_code(search->word))
        return 0;
    int kind = rule_kind_at(walk, search->word - 1);
    u64 callee = kind == NOT_CODE ? NO_CALL : call_before(search->word);
    if (callee == NO_CALL)
        return 0;
    if (kind == RULE_PENDING) {
        search->suspected = true;
    } else if (kind == RULE_NONE) {
        search->found = slot == search->guess.sp || calls_frameless(walk, callee);
        search->suspected |= is_replay();
    } else {
        u64 owner = find_owner(walk, slot);
        search->found = owner && owner - search->called < MAX_FUNCTION_SIZE;
        if (owner && (!may_be_code(callee) || rule_kind_at(walk, callee) == RULE_NONE))
            search->suspected = true;
    }
    return is_over(search->found);
}

CALLBACK long find_prologue(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    u32 code;
    if (read_memory(&code, sizeof(code), walk->search.guess.pc - index))
        return 1;
    walk->search.suspected = !is_prologue(code);
    return is_over(!walk->search.suspected);
}

/* Cuts the stack at this guess if it has skipped a frame. */
VERIFIED_ONCE int review_guess(struct walk *walk, u64 index)
{
    if (!walk || index >= MAX_GUESSES)
        return false;
    struct search *search = &walk->search;
    struct guess *guess = &search->guess;
    *guess = walk->guesses[index];
    /* The walk may have found out by itself, and then knows more of the cause. */
    if (guess->depth == walk->stack.depth && !awaits_table(&walk->stack))
        return true;
    search->start = (guess->sp | (CALL_ALIGNMENT - 1)) + 1 - sizeof(u64);
    search->found = guess->fp - guess->sp > MAX_GUESSED_FRAME;
    search->suspected = false;
    struct walk *context = walk;
    if (!search->found && search->start < guess->fp) {
        search->called = call_before(guess->caller);
        if (!may_be_code(search->called) || rule_kind_at(walk, search->called) != RULE_CFA)
            search->called = 0;
        u64 slots = (guess->fp - search->start + CALL_ALIGNMENT - 1) / CALL_ALIGNMENT;
        bpf_loop(slots, find_skipped_caller, &context, 0);
    }
    /* If the caller does not tell whose frame it is, the function's own code decides. */
    if (search->suspected && !is_replay())
        bpf_loop(MAX_ENTRY_STUB_SIZE, find_prologue, &context, 0);
    if (!search->found && !search->suspected)
        return false;
    walk->hash = mix(walk->hash, guess->depth);
    walk->stack.depth = guess->depth;
    /* Without the code or the tables at hand, it is a mere suspicion. */
    bool too_early = is_replay() || (awaits_table(&walk->stack) && !search->found);
    walk->stack.ending = too_early ? UNWIND_MAPPING_CHANGED : UNWIND_BAD_FRAME_POINTER;
    return true;
}

/* Such an address is a function pointer, even if the code before it ends in a call. */
INLINE bool starts_function(struct walk *walk, u64 address)
{
    struct rule *rule = &walk->site.rule;
    return rule_kind_at(walk, address) == RULE_CFA && rule->cfa_register == REGISTER_SP &&
           rule->cfa_offset == sizeof(u64);
}

INLINE bool follows_call(struct walk *walk, u64 address, int kind)
{
    u64 callee = starts_function(walk, address) ? NO_CALL : call_before(address);
    /* What has no rule and has never run is data, as in the vDSO. */
    return callee != NO_CALL && (callee != UNSEEN_CALL || kind != RULE_NONE || is_replay());
}

CALLBACK long find_caller_above(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    u64 slot = walk->search.start + (u64)index * sizeof(u64), address = 0;
    if (!read_through_window(walk, slot, &address))
        return 1;
    if (!may_be_code(address))
        return 0;
    int kind = rule_kind_at(walk, address - 1);
    if (kind == NOT_CODE || (kind != RULE_SIGNAL && !follows_call(walk, address, kind)))
        return 0;
    /* Libraries keep a coroutine's saved registers above its stack, the pc after the sp. No frame
     * holds the address of a deeper one. */
    if (read_word(slot - sizeof(u64), &address) && slot - address < SAVED_STACK_DEPTH)
        return 0;
    walk->search.found = true;
    return 1;
}

/* A walk of such a stack has a root to reach: `_start`, or the first function of a thread. */
INLINE bool on_threads_own_stack(const struct walk *walk)
{
    u64 sp = walk->last_sp;
    if (walk->in_main_thread)
        return walk->stack_top - sp < MAIN_STACK_BYTES;
    return walk->stack_top - sp < THREAD_STACK_TOP || in_range(walk->stack_block, sp);
}

/* Whether the walk has failed as it would at a coroutine's first frame. */
INLINE bool may_end_at_root(struct walk *walk)
{
    switch (walk->stack.ending) {
    case UNWIND_BAD_RETURN_ADDRESS:
        return true;
    case UNWIND_NO_UNWIND_INFO: /* in a few instructions that call the first function */
        return walk->last_return;
    case UNWIND_UNREADABLE_STACK: /* or these have a rule, which leads just beyond the stack */
        return !is_replay() && walk->last_return && walk->last_sp % PAGE_SIZE == 0;
    default:
        return false;
    }
}

/* Tells garbage from code that the collector has yet to hear of. In doubt it is code. */
INLINE bool is_not_code(struct walk *walk)
{
    if (!may_be_code(walk->pc))
        return true;
    if (is_replay())
        return false;
    /* An interpreter's frames have been read by now, so its windows are free. */
    struct map_cursor *cursor = OVERLAY(struct map_cursor, walk->codes.words);
    enum map_step step = look_up_address(cursor, thread_mm(), walk->pc - 1);
    return step == MAP_STEP_ON || (step == MAP_STEP_FOUND && !(cursor->flags & VM_EXEC));
}

VERIFIED_ONCE int review_ending(struct walk *walk)
{
    if (!walk || !walk->last_sp)
        return 0;
    struct stack *stack = &walk->stack;
    walk->search.start = walk->last_sp;
    if (stack->ending == UNWIND_UNKNOWN_MAPPING && !walk->interrupted && is_not_code(walk)) {
        stack->ending = UNWIND_BAD_RETURN_ADDRESS;
        walk->search.start = walk->registers[REGISTER_SP];
    }
    if (!is_in_file(*latest_frame(walk)) || !may_end_at_root(walk) || on_threads_own_stack(walk))
        return 0;
    u64 key = mix(mix(walk->layout, 1), *latest_frame(walk));
    if (!cache_get(&known_roots, key, false)) {
        walk->search.found = false;
        struct walk *context = walk;
        bpf_loop(CLEAR_ABOVE_ROOT / sizeof(u64), find_caller_above, &context, 0);
        if (walk->search.found)
            return 0;
        if (thread_source() == RUNNING_THREAD)
            cache_put(&known_roots, key, true);
    }
    stack->ending = UNWIND_COMPLETE;
    /* Some libraries have the first function return to another, such as `abort`. The frame that was
     * made of that address lies in whatever code precedes it. */
    stack->depth -= walk->last_return && starts_function(walk, walk->last_return);
    return 0;
}

VERIFIED_ONCE int review_walk(struct walk *walk)
{
    if (!walk)
        return 0;
    walk->search.steps = 0;
    for (u64 index = 0; index < MAX_GUESSES && index < walk->guess_count; index++)
        if (review_guess(walk, index))
            break;
    if (walk->stack.ending == UNWIND_COMPLETE)
        return 0;
    /* A walk that has to wait takes the answer with it. */
    if (!walk->in_main_thread && !is_replay())
        find_stack_block(walk);
    return review_ending(walk);
}
