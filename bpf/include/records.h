/* What crosses the rings. The collector reads these layouts from the object's BTF. */
#pragma once

#include "include/kernel.h"

#define MAX_KERNEL_FRAMES 127
#define MAX_KERNEL_BYTES (MAX_KERNEL_FRAMES * 8)
#define MAX_FRAMES 1280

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
    PROFILE_HELD_SPACE,
    PROFILE_HELD_LEFT,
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

/* Other values of `ending`, which no recording holds. */
enum special_ending {
    AT_NULL_FRAME_POINTER = 0xfe, /* in generated code: the collector knows if that is a root */
    NOT_A_STACK = 0xff,           /* the record is a `code_part` */
};

/* Stack keys below FIRST_STACK_KEY stand for weight that has no stack. */
enum stack_key {
    STACK_LOST = 1,
    STACK_SKIPPED = 2,
    STACK_OTHER = 3,
    STACK_MAPPING_CHANGED = 255,
    FIRST_STACK_KEY = 256
};

/* A frame is one word, told apart by its top bits:
 *
 *   0x0000, 0, address (47 bits)                       code outside any file
 *   0x0000, 0b10000, code (43)                         generated code that a walker has identified
 *   0, module (23 bits, from 0x100), ELF address (40)  code in a file
 *   0b10, ends a run (1), code (43), position (18)     interpreted code
 *   0xc...                                             no frame, but a walker's note to itself
 *   0xd0, module                                       the next frame calls this interpreter's loop
 *   0xd8, module                                       this interpreter's frames follow
 *   0xe, module (20), 0 (40)                           a wait for an interpreter's global lock
 *   0xffff...                                          kernel code
 */
enum frame_format {
    FRAME_ADDRESS_BITS = 40,
    ADDRESS_BITS = 48,
    CODE_SHIFT = 21, /* from a code's key to its bits in a frame */
    POSITION_BITS = 18,
    UNKNOWN_POSITION = (1 << POSITION_BITS) - 1,
    /* The top bytes, in rising order but for the flag. */
    FRAME_TAG_SHIFT = 56,
    FRAME_ENDS_RUN = 0x20,
    FRAME_INTERPRETED = 0x80,
    FRAME_NOTE = 0xc0,
    FRAME_LOOP_CALL = 0xd0,
    FRAME_INTERPRETER = 0xd8,
    FRAME_GLOBAL_LOCK = 0xe0,
    FRAME_KERNEL = 0xff,
};
#define FRAME_TAG(tag) ((u64)(tag) << FRAME_TAG_SHIFT)
#define ADDRESS_MASK ((1ull << ADDRESS_BITS) - 1)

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
    u64 frames[MAX_FRAMES]; /* leaf first */
};

enum code_part_kind {
    PART_LINES,
    PART_LINE_INDEX,
    PART_FILE,
    PART_NAME,
};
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
    s32 first_line;
    u32 offset;
    u8 kind;
    u8 width;
    u64 words[CHUNK_WORDS];
};

struct stack_page {
    u64 key;
    u64 address;
    u8 bytes[PAGE_SIZE];
    u8 odd; /* no walk has an odd size, so the size tells the two apart */
} __attribute__((packed));

EXPORT(enum, profile);
EXPORT(enum, unwind_status);
EXPORT(enum, special_ending);
EXPORT(enum, stack_key);
EXPORT(enum, frame_format);
EXPORT(struct, event);
EXPORT(struct, stack_page);
