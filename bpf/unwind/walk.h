/* The state of a stack walk: its frames, its registers and its view of the target's memory. */
#pragma once

#include "unwind/tables.h"
#include "unwind/thread.h"

#define MAX_DEFERRED_PAGES 64
#define BIT(number) (1 << (number))

/* Keys of the stacks and code that the collector has. One that is pushed out is sent again. */
#define SENT_STACKS 131072
MAP(sent_stacks, MAP_ARRAY, u32, u64, SENT_STACKS, MMAPABLE);

INLINE u64 *sent_entry(u64 key)
{
    return array_entry(&sent_stacks, (key >> 32) % SENT_STACKS);
}

/* What a step function returns. */
enum {
    WALK_ON,
    WALK_OVER
};

/* A step's outcome as a callback of `bpf_loop` must return it. The compiler may know that it is 0
 * or 1 already, but the verifier does not. */
INLINE long is_over(int step)
{
    u64 outcome = (u32)step;
    OPAQUE(outcome);
    return outcome != WALK_ON;
}

INLINE int end_walk(struct walk *walk, enum unwind_status ending)
{
    walk->stack.ending = ending;
    return WALK_OVER;
}

INLINE bool awaits_table(const struct stack *stack)
{
    return stack->ending == UNWIND_TABLE_NOT_READY || stack->ending == UNWIND_UNKNOWN_MAPPING;
}

INLINE bool push_frame(struct walk *walk, u64 frame)
{
    u64 depth = walk->stack.depth;
    OPAQUE(depth);
    if (depth >= MAX_FRAMES)
        return false;
    walk->stack.frames[depth] = frame;
    walk->stack.depth = depth + 1;
    walk->hash = mix(walk->hash, frame);
    return true;
}

INLINE u64 *frame_at(struct walk *walk, u64 index)
{
    OPAQUE(index);
    return &walk->stack.frames[index < MAX_FRAMES ? index : 0];
}

INLINE bool window_holds(const struct memory_window *window, u64 address, u64 size)
{
    u64 offset = address - window->start;
    return offset < window->size && offset + size <= window->size && offset % 8 == 0;
}

INLINE u64 window_word(const struct memory_window *window, u64 address)
{
    u64 index = (address - window->start) / 8;
    OPAQUE(index);
    return window->words[index % WINDOW_WORDS];
}

/* Reads ahead from `address`, but not into the next page, which may not be resident. */
VERIFIED_ONCE int move_window(struct walk *walk, u64 address)
{
    if (!walk)
        return false;
    struct memory_window *window = &walk->window;
    u64 size = PAGE_SIZE - address % PAGE_SIZE;
    OPAQUE(size);
    if (size > WINDOW_BYTES)
        size = WINDOW_BYTES;
    if (address % 8)
        size = 8;
    bool read = read_memory(window->words, size, address) == 0;
    window->start = address;
    window->size = read && address % 8 == 0 ? size : 0;
    return read;
}

/* As `read_word`, for addresses that rise slowly. A helper call costs more than all else that a
 * frame needs. */
INLINE bool read_through_window(struct walk *walk, u64 address, u64 *word)
{
    if (!window_holds(&walk->window, address, 0) && !move_window(walk, address))
        return false;
    *word = window_word(&walk->window, address);
    return true;
}

/* Returns UNWIND_COMPLETE if `value` was set, or else why not. */
VERIFIED_ONCE int read_register(struct walk *walk, u64 number, u64 *value)
{
    if (!walk || !value || number >= REGISTER_COUNT || !(walk->known >> number & 1))
        return UNWIND_UNKNOWN_REGISTER;
    *value = walk->registers[number];
    if (walk->spilled >> number & 1 && !read_word(*value, value))
        return UNWIND_UNREADABLE_STACK;
    return UNWIND_COMPLETE;
}
