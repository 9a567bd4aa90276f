/* One call of an allocator function: its arguments, and whether it is made by another. */
#pragma once

#include "probes/heap_blocks.h"

/* A probe's tag: its `enum signature` in the low byte, then these. */
enum heap_tag {
    TAG_ALLOCATOR_SHIFT = 8,
    TAG_PLAIN = 1 << 12,       /* the first argument, or the result, is in its usual register */
    TAG_STEPPED = 1 << 13,     /* the kernel has to single-step the instruction */
    TAG_ENDS_UNSEEN = 1 << 14, /* the function can jump to code whose exits are not known */
    TAG_NO_EXITS = 1 << 15,    /* none of its own exits can be probed */
    TAG_FUNCTION_SHIFT = 16,
};

enum signature {
    SIGNATURE_MALLOC,         /* (size) */
    SIGNATURE_CALLOC,         /* (count, size) */
    SIGNATURE_MEMALIGN,       /* (alignment, size) */
    SIGNATURE_POSIX_MEMALIGN, /* (&block, alignment, size) */
    SIGNATURE_REALLOC,        /* (block, size) */
    SIGNATURE_REALLOCARRAY,   /* (block, count, size) */
    SIGNATURE_STRDUP,         /* (string) */
    SIGNATURE_STRNDUP,        /* (string, limit) */
    SIGNATURE_FREE,           /* (block) */
    SIGNATURE_MMAP,           /* (address, size, protection, flags) */
    SIGNATURE_MREMAP,         /* (mapping, old size, size) */
    SIGNATURE_MUNMAP,         /* (address, size) */
};

/* No allocation of this size can succeed. */
#define IMPOSSIBLE_SIZE (1ull << 47)
/* An allocator function calls another from no further down the stack. An unknown one may be a
 * debugging tool's, with a backtrace in its frame. */
#define MAX_NESTED_BYTES 1024
#define MAX_NESTED_IN_UNKNOWN 65536
/* What a wrapper may keep in front of a block. */
#define MAX_HEADER_BYTES 4096
#define MAX_LIBRARIES 8
#define MAP_FIXED 0x10
#define MAP_ANONYMOUS 0x20

/* A free, from the start of its call until it is known to have happened. */
struct release {
    u64 address;
    struct block block;
    u64 caller; /* a stack key */
    u32 weight; /* the calls that this one stands for; 0 if it was not sampled */
    u16 tracked;
    u16 partial; /* `block` has the size of the part that is freed, and the rest lives on */
};

/* Times a thread from one hit to the next. */
struct stopwatch {
    u64 began_cpu; /* the latest hit's program */
    u64 ended, ended_cpu;
    u64 pc;    /* 0 unless it is in an allocator */
    u64 taken; /* by all hits so far */
    u32 price;
    u8 phase;
    bool bare; /* this hit is an exit, and the one before was malloc's entry */
    bool enters_malloc;
};

struct heap_thread {
    /* The latest hit. */
    u64 time;
    u64 arguments[4];
    u64 hit_frame;
    u64 hit_tag;
    u32 pid;
    u32 tid;
    u32 window;
    u32 weight; /* the blocks that the call stands for; 0 if it was not sampled */
    u64 window_start;
    u64 born;
    s64 holds; /* by how much it changes the number of recent blocks */
    struct stopwatch stopwatch;

    /* The call in progress. */
    u64 frame; /* 0 if there is none */
    u64 tag;
    u64 caller;
    u64 size;
    u64 server; /* the innermost allocator that was asked for the same size */
    u64 out;    /* where posix_memalign puts the block */
    struct release release;
    struct block block;
    u64 continued;    /* BLOCK_CONTINUED or 0 */
    u64 last_mapping; /* and its end, for a munmap of its middle */
    u64 last_mapping_end;

    u64 freed; /* by the latest call, if that was a free */
    u64 freed_tag;
    u64 freed_frame;
    u64 freed_caller; /* 0 unless it was an unknown allocator's */
    u64 random;
};
MAP(heap_threads, MAP_TASK_STORAGE, int, struct heap_thread, 0, NO_PREALLOC);

/* The code of the allocators' libraries. What they map is counted when it is handed out. */
struct allocator_code {
    u64 ranges[MAX_LIBRARIES][2];
};
MAP(heap_code, MAP_HASH, u32, struct allocator_code, 8192, NO_PREALLOC);

INLINE enum signature signature_of(u64 tag)
{
    return tag & 0xff;
}

INLINE enum allocator allocator_of(u64 tag)
{
    return tag >> TAG_ALLOCATOR_SHIFT & 15;
}

INLINE bool frees_only(enum signature signature)
{
    return signature == SIGNATURE_FREE || signature == SIGNATURE_MUNMAP;
}

INLINE bool frees(enum signature signature)
{
    return frees_only(signature) || signature == SIGNATURE_REALLOC ||
           signature == SIGNATURE_REALLOCARRAY || signature == SIGNATURE_MREMAP;
}

INLINE u64 product(u64 count, u64 size)
{
    if (!count || !size)
        return 0;
    /* Hidden, or clang would see a test for overflow and ask for a 128-bit multiplication. */
    u64 most = IMPOSSIBLE_SIZE / size;
    OPAQUE(most);
    return count > most ? IMPOSSIBLE_SIZE : count * size;
}

struct string {
    u64 start;
    u64 length;
    u64 limit;
};

CALLBACK long measure_piece(u32 index, struct string *string)
{
    char piece[65];
    long copied = bpf_probe_read_user_str(piece, sizeof(piece), string->start + string->length);
    if (copied > 0)
        string->length += copied - 1;
    return copied != sizeof(piece) || string->length >= string->limit;
}

/* Up to 4 MiB are measured. */
VERIFIED_ONCE u64 string_size(u64 start, u64 limit)
{
    struct string string = {start, 0, limit};
    bpf_loop(1 << 16, measure_piece, &string, 0);
    return (string.length < limit ? string.length : limit) + 1;
}

VERIFIED_ONCE u64 requested_size(struct heap_thread *thread)
{
    if (!thread)
        return 0;
    u64 *arguments = thread->arguments;
    switch (signature_of(thread->hit_tag)) {
    case SIGNATURE_MALLOC:
        return arguments[0];
    case SIGNATURE_CALLOC:
        return product(arguments[0], arguments[1]);
    case SIGNATURE_POSIX_MEMALIGN:
    case SIGNATURE_MREMAP:
        return arguments[2];
    case SIGNATURE_REALLOCARRAY:
        return product(arguments[1], arguments[2]);
    case SIGNATURE_STRDUP:
        return string_size(arguments[0], IMPOSSIBLE_SIZE);
    case SIGNATURE_STRNDUP:
        return string_size(arguments[0], arguments[1]);
    default:
        return arguments[1];
    }
}

/* The call in progress may have been left by longjmp or an exception. It is believed only while
 * its return address, or another tracer's stand-in for that, is still on the stack. */
VERIFIED_ONCE int is_nested(struct heap_thread *thread)
{
    if (!thread || !thread->frame || thread->hit_frame > thread->frame)
        return false;
    u64 depth = thread->frame - thread->hit_frame;
    bool unknown = allocator_of(thread->tag) == ALLOCATOR_CUSTOM;
    u64 most = unknown ? MAX_NESTED_IN_UNKNOWN : MAX_NESTED_BYTES;
    if (depth > most && signature_of(thread->hit_tag) < SIGNATURE_MMAP)
        return false;
    u64 word = word_at(thread->frame);
    if (word == uprobe_page(bpf_get_current_task_btf()))
        return true;
    return word && word == thread->caller && (depth || thread->hit_tag != thread->tag);
}

/* Whether this free is how a wrapper's free gives back the block together with its header. */
VERIFIED_ONCE int frees_header(struct heap_thread *thread)
{
    if (!thread || !thread->freed_caller || thread->hit_frame > thread->freed_frame ||
        thread->hit_tag == thread->freed_tag ||
        thread->freed - thread->arguments[0] > MAX_HEADER_BYTES)
        return false;
    /* Two blocks of one unknown allocator may lie as close, and be freed from the same place. */
    if (allocator_of(thread->hit_tag) == ALLOCATOR_CUSTOM)
        return false;
    return word_at(thread->freed_frame) == thread->freed_caller;
}

/* A block that is passed up unchanged has the headers of the allocator that made it. */
VERIFIED_ONCE int note_nested(struct heap_thread *thread)
{
    struct heap_process *process = thread ? heap_process(thread->pid) : NULL;
    if (!process || signature_of(thread->hit_tag) >= SIGNATURE_FREE ||
        thread->server == ALLOCATOR_MMAP)
        return 0;
    enum allocator inner = allocator_of(thread->hit_tag);
    if (thread->server == ALLOCATOR_CUSTOM && inner != ALLOCATOR_CUSTOM &&
        signature_of(thread->tag) == SIGNATURE_MALLOC && process->beneath != inner + 1)
        process->beneath = inner + 1;
    if (requested_size(thread) == thread->size)
        thread->server = inner;
    return 0;
}

/* Whether the nested call is the one to count, since the outer one's block will not be seen. */
INLINE bool takes_over(const struct heap_thread *thread)
{
    bool maps = allocator_of(thread->hit_tag) == ALLOCATOR_MMAP;
    bool is_part = !frees_only(signature_of(thread->hit_tag)) || frees(signature_of(thread->tag));
    return thread->tag & TAG_NO_EXITS && is_part &&
           maps == (allocator_of(thread->tag) == ALLOCATOR_MMAP);
}

VERIFIED_ONCE int is_allocator_code(u32 pid, u64 address)
{
    struct allocator_code *code = bpf_map_lookup_elem(&heap_code, &pid);
    for (int i = 0; code && i < MAX_LIBRARIES; i++) {
        if (address >= code->ranges[i][0] && address < code->ranges[i][1])
            return true;
    }
    return false;
}

EXPORT(enum, heap_tag);
EXPORT(enum, signature);
