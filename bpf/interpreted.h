/* What the walkers of interpreters share.
 *
 * An interpreter's frames are pushed before the native ones, because they lie in the heap, which a
 * deferred walk no longer has. Each run of them belongs to one call of the interpreter's loop. The
 * native walk marks those calls, and the collector moves each run to its mark. */
#pragma once

#include "output.h"
#include "walk.h"

/* Leaves room for the innermost native frames. */
#define MAX_INTERPRETED_DEPTH (MAX_FRAMES - 192)
#define MAX_PART_CHUNKS 256
/* A line table is told from one that was at its address by its size and by this much of it. */
#define HASHED_TABLE_BYTES 128
#define COUNTED_WALKS 1000

enum walker {
    WALKER_PYTHON,
    WALKER_RUBY,
};

/* One build of an interpreter. */
struct interpreter {
    u64 settings[16]; /* its walker's own struct */
    u32 walker;
    u32 walked; /* walks that found frames and reached the outermost, up to COUNTED_WALKS */
    u32 failed; /* walks that met something impossible meanwhile */
    u32 unused;
};
MAP(interpreters, MAP_HASH, u32, struct interpreter, 1024, NO_PREALLOC);

struct mapped_interpreter {
    u64 bias;
    u64 module;
};
/* By layout. Only odd layouts have an entry, so that other processes need no lookup. */
MAP(mapped_interpreters, MAP_HASH, u32, struct mapped_interpreter, 16384, NO_PREALLOC);

EXPORT(enum, walker);
EXPORT(enum, code_part_kind);
EXPORT(struct, code_part);

/* Some bytes in the target. */
struct span {
    u64 address;
    u64 size;
    u64 width; /* of a character, or 0 for UTF-8 */
};

/* 0 if it cannot be read. */
INLINE u64 word_at(u64 address)
{
    u64 word;
    bpf_probe_read_user(&word, sizeof(word), address);
    return word;
}

/* Reads the start of a struct at once, for `loaded` to take its members from. */
INLINE bool load(struct walk *walk, u64 address, u64 size)
{
    OPAQUE(size);
    return size <= CHUNK_BYTES && !bpf_probe_read_user(walk->code.words, size, address);
}

/* By index, or newer compilers load each byte by itself. Volatile, as it is read as any type. */
#define LOADED(type, walk, offset)                                                                 \
    ({                                                                                             \
        u64 index_ = (offset) / sizeof(type);                                                      \
        OPAQUE(index_);                                                                            \
        ((volatile type *)(walk)->code.words)[index_ % (CHUNK_BYTES / sizeof(type))];              \
    })

INLINE u64 loaded(const struct walk *walk, u64 offset)
{
    return LOADED(u64, walk, offset);
}

/* Frames that lie next to each other are read together, into the window that the native walk will
 * use later. Makes sure that it holds `size` bytes at `address`, by reading from `start` to `end`.
 */
INLINE bool in_window(struct walk *walk, u64 address, u64 size, u64 start, u64 end)
{
    u64 offset = address - walk->window_start;
    if (offset < walk->window_size && offset + size <= walk->window_size)
        return true;
    size = end - start;
    OPAQUE(size);
    walk->window_start = start;
    walk->window_size = size;
    return size <= sizeof(walk->window) && !bpf_probe_read_user(walk->window, size, start);
}

INLINE u64 window_word(const struct walk *walk, u64 address)
{
    u64 index = (address - walk->window_start) / 8;
    OPAQUE(index);
    return walk->window[index % WINDOW_WORDS];
}

/* Text that was evaluated has a "file" such as <string> or (eval), and often the same name too. Its
 * line table is all that tells it from other such text. Elsewhere that read is spared. */
INLINE bool is_evaluated(const struct span *file)
{
    u8 first = word_at(file->address);
    return first == '<' || first == '(';
}

INLINE int end_interpreted(struct walk *walk, enum ending ending)
{
    walk->interpreted.ending = ending;
    return WALK_OVER;
}

/* Covers the size, and the first `most` bytes. */
VERIFIED_ONCE u64 hash_memory(struct walk *walk, u64 address, u64 size, u64 most)
{
    u64 hash = mix(1, size);
    if (size > most)
        size = most;
    OPAQUE(size);
    if (!walk || size > CHUNK_BYTES)
        return 0;
    walk->code.words[size / 8 % CHUNK_WORDS] = 0;
    if (!load(walk, address, size))
        return 0;
    for (u64 at = 0; at < CHUNK_WORDS && at * 8 < size; at++)
        hash = mix(hash, walk->code.words[at]);
    return hash;
}

struct sending {
    struct walk *walk;
    u64 address;
    u64 size;
    bool full;
};

CALLBACK long send_chunk(u32 index, struct sending *sending)
{
    struct code_part *part = &sending->walk->code;
    part->offset = index * CHUNK_BYTES;
    u64 size = sending->size - part->offset;
    OPAQUE(size);
    if (size > CHUNK_BYTES)
        size = CHUNK_BYTES;
    if (bpf_probe_read_user(part->words, size, sending->address + part->offset))
        size = 0;
    u64 record_size = __builtin_offsetof(struct code_part, words) + size;
    sending->full = bpf_ringbuf_output(&stacks, part, record_size, wakeup_if_filling(&stacks));
    return sending->full || size < CHUNK_BYTES;
}

/* Sends a part of the code that `is_new_code` was last asked about. False if the ring is full. */
VERIFIED_ONCE int send_part(struct walk *walk, enum code_part_kind kind, const struct span *span)
{
    if (!walk || !span)
        return false;
    walk->code.time = walk->stack.time;
    walk->code.pid = walk->stack.pid;
    walk->code.ending = NOT_A_STACK;
    walk->code.kind = kind;
    walk->code.width = span->width;
    struct sending sending = {walk, span->address, span->size};
    bpf_loop(kind == PART_NAME || kind == PART_FILE ? 1 : MAX_PART_CHUNKS, send_chunk, &sending, 0);
    return !sending.full;
}

/* Addresses are reused for other code, so `fingerprint` must cover all that would be sent. If this
 * returns true, send the parts, the name last, and then call `remember_code`. */
INLINE bool is_new_code(struct walk *walk, u64 fingerprint, u32 first_line)
{
    walk->code.key = mix(mix(fingerprint, walk->born), walk->stack.pid);
    walk->code.first_line = first_line;
    u64 *sent = sent_entry(walk->code.key);
    return sent && *sent != walk->code.key;
}

INLINE void remember_code(struct walk *walk)
{
    u64 *sent = sent_entry(walk->code.key);
    if (sent)
        *sent = walk->code.key;
}

/* A frame of the code that `is_new_code` was last asked about. */
INLINE int push_interpreted(struct walk *walk, u64 position)
{
    if (walk->stack.depth >= MAX_INTERPRETED_DEPTH)
        return end_interpreted(walk, ENDING_TOO_DEEP);
    if (position > UNKNOWN_POSITION)
        position = UNKNOWN_POSITION;
    push_frame(walk, FRAME_INTERPRETED | walk->code.key >> CODE_SHIFT << POSITION_BITS | position);
    walk->interpreted.run_open = true;
    return WALK_ON;
}

INLINE u64 *frame_at(struct walk *walk, u64 index)
{
    OPAQUE(index);
    return &walk->stack.frames[index < MAX_FRAMES ? index : 0];
}

/* The latest frame is the one that the interpreter's loop was called for. */
INLINE void end_run(struct walk *walk)
{
    *frame_at(walk, walk->stack.depth - 1) |= FRAME_ENDS_RUN;
    walk->hash = mix(walk->hash, FRAME_ENDS_RUN);
    walk->interpreted.run_open = false;
}

/* An address in the native frame of the next call of the interpreter's loop. The list of them is
 * kept among the frames, where a deferred walk keeps it, but it is no part of the stack's key. */
INLINE void push_anchor(struct walk *walk, u64 address)
{
    struct interpreted *state = &walk->interpreted;
    u64 index = walk->stack.depth, word = FRAME_ANCHOR | (address & ADDRESS_MASK);
    if (index > MAX_INTERPRETED_DEPTH)
        return;
    *frame_at(walk, index) = word;
    walk->stack.depth = index + 1;
    if (state->anchor)
        *frame_at(walk, state->last_anchor) |= index << ADDRESS_BITS;
    else
        state->anchor = index + 1;
    state->last_anchor = index;
}

/* Marks the native frame that was just left if it is a call of the interpreter's loop. */
VERIFIED_ONCE int mark_loop_call(struct walk *walk)
{
    if (!walk)
        return 0;
    struct interpreted *state = &walk->interpreted;
    u64 *latest = frame_at(walk, walk->stack.depth - 1);
    if (state->anchor) {
        u64 anchor = *frame_at(walk, state->anchor - 1);
        if ((anchor & ADDRESS_MASK) >= walk->registers[REGISTER_SP])
            return 0;
        u64 next = (anchor ^ FRAME_ANCHOR) >> ADDRESS_BITS;
        state->anchor = next ? next + 1 : 0;
    } else if (*latest - state->loop_start >= state->loop_size) {
        return 0;
    }
    if (push_frame(walk, *latest))
        *latest = FRAME_LOOP_CALL;
    return 0;
}
