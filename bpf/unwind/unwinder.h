/* The unwinder that every probe shares: `capture_stack` returns a key for the current stack. */
#pragma once

#include "unwind/expected_code.h"
#include "unwind/dispatch.h"
#include "unwind/native.h"

/* One frame: its mapping tells which walker is to step out of it. What every frame needs is inlined
 * here: under the mitigations of some CPUs, each return in the kernel is mispredicted. */
CALLBACK long step(u32 index, struct walk **context)
{
    struct walk *walk = *context;
    if (is_over(enter_frame(walk)))
        return 1;
    u64 walkers = walk->site.walkers & walk->walkers;
    int outcome = walkers ? step_by_walkers(walk, walkers) : WALK_DECLINED;
    if (is_over(outcome == WALK_DECLINED ? native_step(walk) : outcome))
        return 1;
    if (walkers)
        after_step_by_walkers(walk, walkers);
    return 0;
}

VERIFIED_ONCE int take_steps(struct walk *walk)
{
    if (!walk)
        return 0;
    walk->stack.ending = UNWIND_TOO_DEEP;
    walk->window.size = walk->guess_count = 0;
    bpf_loop(MAX_FRAMES + 1, step, &walk, 0);
    return 0;
}

INLINE int run_walk(struct walk *walk)
{
    take_steps(walk);
    if (walk->guess_count || walk->stack.ending != UNWIND_COMPLETE)
        review_walk(walk);
    if (walk->stack.ending == UNWIND_COMPLETE)
        walk->stack.ending = walk->interpreted_ending;
    return 0;
}

CALLBACK long push_kernel_frame(u32 index, struct walk **walk)
{
    u64 depth = index;
    OPAQUE(depth);
    if (depth < MAX_KERNEL_FRAMES)
        push_frame(*walk, (*walk)->stack.frames[depth] - (depth > 0));
    return 0;
}

VERIFIED_ONCE int push_kernel_frames(struct walk *walk, u32 count)
{
    return walk && bpf_loop(count, push_kernel_frame, &walk, 0);
}

/* Returns before the walk runs: 6.1 allows all nested calls 512 bytes of stack together. */
VERIFIED_ONCE int start_user_walk(struct walk *walk)
{
    const struct cpu_registers *registers = thread_registers();
    if (!walk || !registers)
        return WALK_OVER;
    walk->walkers = 0;
    drop_frames_since(walk, walk->user_start);
    to_dwarf_order(walk->registers, registers);
    walk->pc = PROGRAM_COUNTER(registers);
    walk->known = BIT(REGISTER_COUNT) - 1;
    walk->spilled = 0;
    /* A system call, like a call, may be the last instruction of its function. */
    walk->interrupted = !returns_from_syscall(registers);
    walk->guessed = walk->leapt = false;
    walk->last_sp = 0;
    if (!enter_thread(walk, registers))
        return end_walk(walk, UNWIND_COMPLETE); /* the kernel's frames are the whole stack */
    if (in_32_bit_mode(registers))
        return end_walk(walk, UNWIND_COMPAT_PROCESS);
    walk->in_main_thread = walk->stack_top != 0;
    /* The C libraries put a thread's control block right above its stack. */
    if (!walk->in_main_thread)
        walk->stack_top = thread_pointer();
    walk->interpreted_ending = UNWIND_COMPLETE;
    return WALK_ON;
}

INLINE void walk_user_stack(struct walk *walk)
{
    if (start_user_walk(walk) != WALK_ON)
        return;
    if (walk->layout & 1)
        begin_walkers(walk);
    run_walk(walk);
}

INLINE u64 to_stack_key(u64 hash)
{
    return hash < FIRST_STACK_KEY ? hash + FIRST_STACK_KEY : hash;
}

/* The stack's key, once the collector is sure to get the stack; or else STACK_LOST. */
VERIFIED_ONCE u64 send_stack(struct walk *walk)
{
    if (!walk)
        return STACK_LOST;
    struct stack *stack = &walk->stack;
    if (awaits_table(stack)) {
        /* Its frames are not known yet, so it gets a key of its own. */
        stack->key = to_stack_key(mix(mix(stack->time, walk->registers[REGISTER_SP]), stack->pid));
        if (defer_walk(walk))
            return stack->key;
    }

    u64 key = stack->key = to_stack_key(mix(walk->hash, stack->ending));
    u64 *sent = sent_entry(key);
    u64 depth = stack->depth;
    OPAQUE(depth);
    if (!sent || depth > MAX_FRAMES)
        return STACK_LOST;
    if (*sent != key) {
        u64 size = __builtin_offsetof(struct stack, frames) + depth * sizeof(u64);
        if (!send_record(stack, size))
            return STACK_LOST;
        *sent = key;
    }
    return key;
}

INLINE void begin_stack(struct walk *walk, const struct target *target)
{
    walk->hash = 1;
    walk->born = target->born;
    walk->layout = target->layout;
    walk->stack.time = target->time;
    walk->stack.pid = target->pid;
    walk->stack.depth = 0;
}

/* `walk` is scratch space that nothing else uses until this returns. To start with the kernel's
 * frames, have a helper put them in `walk->stack.frames`, and pass its result as `kernel_bytes`. */
INLINE u64 capture_stack(struct walk *walk, const struct target *target, long kernel_bytes)
{
    begin_stack(walk, target);
    if (walk->leaf)
        push_frame(walk, walk->leaf);
    if (kernel_bytes > 0)
        push_kernel_frames(walk, (u64)kernel_bytes / 8);
    walk->user_start = checkpoint(walk);
    walk->repeated = false;
    /* It may start again with a better layout, and then again for a walker. */
#pragma nounroll
    for (int tries = 0; tries < 3; tries++) {
        walk_user_stack(walk);
        if (has_expected_code && walk->stack.ending == UNWIND_UNKNOWN_MAPPING && !tries &&
            take_expected_layout(walk))
            continue;
        if (!walk->walkers || walk->repeated || !a_walker_wants_repeat(walk))
            break;
        walk->repeated = true;
    }
    finish_walkers(walk);
    return send_stack(walk);
}
