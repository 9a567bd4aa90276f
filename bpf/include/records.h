/* What crosses the rings. The collector reads these layouts from the object's BTF. */
#pragma once

#include "include/kernel.h"

#define MAX_KERNEL_FRAMES 127
#define MAX_KERNEL_BYTES (MAX_KERNEL_FRAMES * 8)
#define MAX_FRAMES 1280
#define WINDOW_WORDS 256
#define WINDOW_BYTES (WINDOW_WORDS * 8)

enum profile {
    PROFILE_CPU,
    PROFILE_OFFCPU,
    PROFILE_RUNQUEUE,
    PROFILE_LOCK_WAIT,
    PROFILE_LOCK_HELD,
    PROFILE_ALLOC_SPACE,
    PROFILE_ALLOC_OBJECTS,
    PROFILE_INUSE_SPACE,
    PROFILE_INUSE_OBJECTS,
    PROFILE_PAGE_FAULTS,
    PROFILE_GC_PAUSE,
    PROFILE_MANAGED_SPACE,
    PROFILE_MANAGED_OBJECTS,
    PROFILE_MANAGED_DIED,
    PROFILE_MANAGED_SURVIVED,
    PROFILE_WAKEUPS,
    PROFILE_PREEMPTIONS,
    PROFILE_ALLOC_WATCHED,
    PROFILE_ALLOC_LOCKED,
    PROFILE_LEFT_SPACE,
    PROFILE_LEFT_OBJECTS,
    PROFILE_COUNT,
};

/* How a walk ended. Equal to `UnwindStatus` in ebpfprof/recording/model.py. */
enum unwind_status {
    UNWIND_COMPLETE,
    UNWIND_TOO_DEEP,
    UNWIND_NO_UNWIND_INFO,
    UNWIND_UNSUPPORTED_RULE,
    UNWIND_UNKNOWN_REGISTER,
    UNWIND_UNREADABLE_STACK,
    UNWIND_UNKNOWN_MAPPING,
    UNWIND_TABLE_NOT_READY,
    UNWIND_MAPPING_CHANGED,
    UNWIND_BAD_FRAME_POINTER,
    UNWIND_COMPAT_PROCESS,
    UNWIND_RUNTIME_ERROR,
    UNWIND_BAD_RETURN_ADDRESS,
};

/* Generated code with a null frame pointer. The collector knows whether that is a root. */
#define AT_NULL_FRAME_POINTER 0xfe

/* Stack keys below FIRST_STACK_KEY stand for weight that has no stack. */
enum {
    STACK_LOST = 1,
    STACK_SKIPPED = 2,
    STACK_OTHER = 3,
    FIRST_STACK_KEY = 256
};

/* A frame is one word, told apart by its top bits:
 *
 *   0x0000, 0, address (47 bits)                       code outside any file
 *   0x0000, 0b10000, code (43)                         a JVM's code: see hotspot.h
 *   0, module (23 bits, from 0x100), ELF address (40)  code in a file
 *   0b10, ends a run (1), code (43), position (18)     interpreted code
 *   0xc, index of the next (12), address (48)          no frame, but an anchor: see interpreted.h
 *   0xd000...                                          the next frame calls an interpreter's loop
 *   0xe, module (20), 0 (40)                           a wait for an interpreter's global lock
 *   0xffff...                                          kernel code
 */
#define FRAME_ADDRESS_BITS 40
#define ADDRESS_BITS 48
#define ADDRESS_MASK ((1ull << ADDRESS_BITS) - 1)
#define FRAME_JVM_CODE (1ull << 47)
#define FRAME_INTERPRETED (0x8ull << 60)
#define FRAME_ENDS_RUN (1ull << 61)
#define FRAME_ANCHOR (0xcull << 60)
#define FRAME_LOOP_CALL (0xdull << 60)
#define FRAME_GLOBAL_LOCK (0xeull << 60)
#define CODE_SHIFT 21 /* from a code's key to its bits in a frame */
#define POSITION_BITS 18
#define UNKNOWN_POSITION ((1 << POSITION_BITS) - 1)

/* One sample, of a stack that was sent before it. */
struct event {
    u64 time;
    u64 stack;
    s64 weight;
    u32 pid;
    u32 tid;
    u32 profile;
    u32 unused;
};

/* Sent up to its last frame. */
struct stack {
    u64 key;
    u64 time;
    u32 pid;
    u16 depth;
    u8 ending;
    u8 unused;
    u64 frames[MAX_FRAMES]; /* leaf first */
};

enum code_part_kind {
    PART_LINES,
    PART_LINE_INDEX,
    PART_FILE,
    PART_NAME,
};
#define NOT_A_STACK 0xff
#define CHUNK_BYTES 512
#define CHUNK_WORDS (CHUNK_BYTES / 8)

/* A chunk of an interpreter's code object, sent up to its last byte. It starts like a stack and
 * shares their ring, so that it arrives before the first stack that needs it. */
struct code_part {
    u64 key;
    u64 time;
    u32 pid;
    u16 unused_depth;
    u8 ending; /* NOT_A_STACK */
    u8 unused;
    s32 first_line;
    u32 offset;
    u8 kind;
    u8 width;
    u8 padding[6];
    u64 words[CHUNK_WORDS];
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

struct range {
    u64 start, size;
};

#define NO_ANCHOR (~0ull)

/* The state of a walk through an interpreter's frames. */
struct interpreted {
    u64 bias;    /* of the interpreter's binary */
    u64 frame;   /* the next one */
    u64 outer;   /* the outermost, if the walker knows it */
    u64 context; /* Ruby's, of the thread */
    /* Of the latest frame, which the next one often shares. */
    u64 code, instructions, code_length, file, file_hash;
    /* Calls of the interpreter's loop are known by anchors, or else by this range of frames. */
    u64 loop_start, loop_size;
    u64 anchor;      /* an address in the native frame of the next call */
    u16 anchor_link; /* if not 0, each anchor holds the next at this offset */
    u16 next_anchor; /* or else this is its index among the frames */
    u16 last_anchor;
    u8 ending;
    bool run_open;
    u32 sent_index; /* of the latest code's key */
    bool evaluated; /* of `file` */
    /* What the native walk needs of `struct python`. */
    bool is_python;
    u8 jit_entry_bytes;
    bool left_python_loop; /* with the latest native frame */
    struct range python_loop[2];
    u64 generated_frames;
};

#define PY_MAX_NESTED 16

/* A thread state's next frame, and the anchor of that frame's run. */
struct python_cursor {
    u64 frame, anchor;
};

/* The thread states that run on a thread: see python_states.h. */
struct python_thread {
    struct range stack;
    struct range unexplained; /* holds the calls of the loop that the walk found no anchor in */
    struct range missed;      /* the same of the walk that is being repeated */
    u64 found;                /* the last state that the search found */
    u64 passed;               /* frames that were read to find anchors */
    u64 count, current;
    struct python_cursor next, cursors[PY_MAX_NESTED];
    u64 jit_return;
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
    u64 site[4];        /* a `union site` */
    struct guess guess; /* under review */
    u64 called;         /* the function with tables that the guessed caller has called, or 0 */
    u32 steps;          /* that all guesses have taken */
    bool suspected, found;
    u8 unused[2];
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
    bool interrupted; /* pc is the next instruction, not a return address */
    bool guessed;     /* a frame pointer was followed, so pc may be garbage */
    bool probed;      /* it starts in a probe, where the kernel has put the registers right */
    bool returned;    /* and that is a return probe, so pc is a return address */
    bool leapt;       /* a frame pointer led to another stack: pc must be in generated code */
    bool in_main_thread;
    struct range stack_block; /* of a later thread, from `find_stack_block` */
    struct interpreted interpreted;
    struct stack stack;
    /* Scratch space, which is not sent. */
    struct memory_window window; /* on the stack: it holds the next few frames */
    struct memory_window values, codes, bodies, strings; /* on an interpreter's objects */
    struct hashing hashing;
    u64 hash_of_kernel_part, depth_of_kernel_part; /* where the user's frames start */
    struct code_part code;
    struct python_thread python;
    struct guess guesses[MAX_GUESSES];
    u64 guess_count;
    struct search search;
};

struct stack_page {
    u64 key;
    u64 address;
    u8 bytes[PAGE_SIZE];
    u8 odd; /* no walk has an odd size, so the size tells the two apart */
} __attribute__((packed));

EXPORT(enum, profile);
EXPORT(enum, unwind_status);
EXPORT(struct, event);
EXPORT(struct, stack_page);
