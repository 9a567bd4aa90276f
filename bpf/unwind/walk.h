/* The state of a stack walk: its frames, its registers and its view of the target's memory. */
#pragma once

#include "unwind/tables.h"
#include "unwind/thread.h"

#define MAX_DEFERRED_PAGES 64
#define BIT(number) (1 << (number))
#define TRACKED_REGISTERS (BIT(REGISTER_SP) | BIT(REGISTER_FP) | BIT(REGISTER_BASE))

struct range {
    u64 start, size;
};

/* A copy of a piece of the target's memory. */
struct memory_window {
    u64 start;
    u64 size;
    u64 words[WINDOW_WORDS];
};

struct hashing {
    u64 address, size; /* what is left */
    u64 hash;
};

/* The interpreter whose frames are being read. Each one starts with this cleared. */
struct interpreted {
    u64 bias;    /* of its binary */
    u64 context; /* its state for this thread, if the walker keeps that */
    u64 frame;   /* the next one */
    u64 outer;   /* the outermost, if the walker knows it */
    /* Of the latest frame, which the next one often shares. */
    u64 code, instructions, code_length, file, file_hash;
    u32 sent_index; /* of the latest code's key */
    bool evaluated; /* `file` names text that was evaluated */
    bool run_open;  /* the latest frame does not end a run */
    u8 ending;
};

#define MAX_WALKERS 12

/* The binary of a walker's runtime, in one process. */
struct runtime_binary {
    u64 bias;
    u64 module;
};

/* What a walker keeps for the whole of a walk, even if that is deferred. */
struct walker_state {
    struct runtime_binary binary;
    u64 own[14];
};

/* A step along a frame pointer, in code without tables. */
#define MAX_GUESSES 32
struct guess {
    u64 pc, sp, fp;
    u64 caller; /* the return address that it found */
    u64 depth;  /* of the stack before that caller */
};

/* A search of the stack for return addresses: see review.h. */
struct search {
    u64 start;
    u64 word;
    struct guess guess; /* under review */
    u64 called;         /* the function with tables that the guessed caller has called, or 0 */
    u32 steps;          /* that all guesses have taken */
    bool suspected, found;
};

/* A place in a stack that the walk can go back to. */
struct checkpoint {
    u64 hash, depth;
};

/* A walk in progress. One that has to wait for a table is sent up to its last frame, after the
 * pages of its stack, and comes back to be finished. */
struct walk {
    u64 pc;
    u64 registers[REGISTER_COUNT];
    u64 hash;
    u64 born;        /* of the process */
    u64 trampoline;  /* what return probes put in place of a return address, or 0 */
    u64 leaf;        /* a frame to start with, such as the class of an object, or 0 */
    u64 stack_top;   /* of the thread's own stack */
    u64 last_sp;     /* of the latest native frame, or 0 before the first */
    u64 last_return; /* its pc if that is a return address, or else 0 */
    u32 layout;
    u16 known;   /* a bit for each register */
    u16 spilled; /* the register's entry is the address of its value, which is read when needed */
    u16 walkers; /* a bit for each walker that takes part */
    bool interrupted; /* pc is the next instruction, not a return address */
    bool guessed;     /* a frame pointer was followed, so pc may be garbage */
    bool probed;      /* it starts in a probe, where the kernel has put the registers right */
    bool returned;    /* and that is a return probe, so pc is a return address */
    bool leapt;       /* a frame pointer led to another stack: pc must be in generated code */
    bool in_main_thread;
    bool repeated;            /* a walker has asked for this second try */
    u8 interpreted_ending;    /* UNWIND_COMPLETE, unless frames of an interpreter are missing */
    struct range stack_block; /* of a later thread, from `find_stack_block` */
    struct walker_state states[MAX_WALKERS];
    struct stack stack;
    /* Scratch space, which is not sent. */
    union site site;             /* the latest that was looked up */
    struct memory_window window; /* on the stack: it holds the next few frames */
    struct memory_window values, codes, bodies, strings; /* on an interpreter's objects */
    struct interpreted interpreted;
    struct hashing hashing;
    struct checkpoint user_start, interpreter_start;
    u64 lock_frame; /* stands for the global lock that the thread waits for, or 0 */
    struct code_part code;
    u64 scratch[40]; /* a walker's own, until its hook returns */
    struct guess guesses[MAX_GUESSES];
    u64 guess_count;
    struct search search;
};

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
    WALK_OVER,
    WALK_DECLINED /* a walker leaves the frame to the native rules */
};

/* A step's outcome as a callback of `bpf_loop` must return it. The compiler may know that it is 0
 * or 1 already, but the verifier does not. */
INLINE long is_over(int step)
{
    u64 outcome = (u32)step;
    OPAQUE(outcome);
    return outcome != WALK_ON;
}

INLINE int end_walk(struct walk *walk, u8 ending)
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

INLINE u64 *latest_frame(struct walk *walk)
{
    return frame_at(walk, walk->stack.depth - 1);
}

/* Of a native frame. Other code was generated at run time. */
INLINE bool is_in_file(u64 frame)
{
    return frame >> ADDRESS_BITS;
}

/* Whether the latest native frame was interrupted, and did not make a call. */
INLINE bool was_interrupted(const struct walk *walk)
{
    return !walk->last_return;
}

INLINE struct checkpoint checkpoint(const struct walk *walk)
{
    return (struct checkpoint){walk->hash, walk->stack.depth};
}

INLINE void drop_frames_since(struct walk *walk, struct checkpoint place)
{
    walk->hash = place.hash;
    walk->stack.depth = place.depth;
}

INLINE bool in_range(struct range range, u64 address)
{
    return address - range.start < range.size;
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
