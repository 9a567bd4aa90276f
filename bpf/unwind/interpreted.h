/* What the walkers of interpreters share.
 *
 * An interpreter's frames are pushed before the native ones, because they lie in the heap, which a
 * deferred walk no longer has. Each run of them belongs to one call of the interpreter's loop. The
 * native walk marks those calls, and the collector moves each run to its mark. */
#pragma once

#include "unwind/walker.h"

/* Leaves room for the innermost native frames. */
#define MAX_INTERPRETED_DEPTH (MAX_FRAMES - 192)
#define MAX_PART_CHUNKS 256
/* A line table is told from one that was at its address by its size and by this much of it. */
#define HASHED_TABLE_BYTES 128
/* The text of most names ends this soon after their header. */
#define TEXT_BYTES 48
/* No code object is smaller. */
#define CODE_BYTES 128

/* Spares the search for a thread's state. By `thread_key`. */
WORD_CACHE(thread_states);

EXPORT(enum, code_part_kind);
EXPORT(struct, code_part);

/* Some bytes in the target. */
struct span {
    u64 address;
    u64 size;
    u64 width; /* of a character, or 0 for UTF-8 */
};

INLINE u64 thread_key(const struct walk *walk)
{
    u64 process = mix(walk->born, walk->stack.pid) ^ walk->interpreted.bias;
    return mix(process, thread_pointer());
}

/* What to read beside an object. A read costs nearly the same whatever its size. */
enum reach {
    REACH_BACK, /* on a stack, a full window */
    REACH_AHEAD,
    /* Objects that were made together often lie together. Among scattered ones a full window only
     * misses the cache, so it is taken when the last read was near. */
    REACH_AROUND,
};

/* Keeps out of pages that the `size` bytes at `address` are not in. */
VERIFIED_ONCE int fill_window(struct memory_window *window, u64 address, u64 size, enum reach reach)
{
    if (!window)
        return false;
    u64 below = reach == REACH_BACK ? WINDOW_BYTES - size : 0, most = WINDOW_BYTES;
    if (reach == REACH_AROUND) {
        if (address - window->start + WINDOW_BYTES < 3 * WINDOW_BYTES)
            below = WINDOW_BYTES / 2;
        else
            most = size + TEXT_BYTES;
    }
    u64 start = address - below, page = address & -(u64)PAGE_SIZE;
    if (start < page)
        start = page + address % 8;
    u64 room = ((address + size - 1) | (PAGE_SIZE - 1)) + 1 - start;
    if (room > most)
        room = most;
    OPAQUE(room);
    if (room > WINDOW_BYTES)
        room = WINDOW_BYTES;
    window->start = start;
    window->size = read_memory(window->words, room, start) ? 0 : room;
    return window->size != 0;
}

/* Makes a window hold `size` bytes at `address`. */
INLINE bool look_at(struct memory_window *window, u64 address, u64 size, enum reach reach)
{
    return window_holds(window, address, size) || fill_window(window, address, size, reach);
}

/* The copy of an object that a window holds, until the window is filled again. */
INLINE const u8 *copy_in(const struct memory_window *window, u64 address)
{
    u64 offset = address - window->start;
    OPAQUE(offset);
    return (const u8 *)window->words + offset % WINDOW_BYTES;
}

/* The verifier needs no test of an offset that is a u8: more of the walk follows each window. */
#define MEMBER(type, copy, offset) (*(const type *)((copy) + (offset)))

/* Text that was evaluated has a "file" such as <string> or (eval), and often the same name too. Its
 * line table is all that tells it from other such text. Elsewhere that read is spared. */
INLINE bool is_evaluated(struct walk *walk, const struct span *file)
{
    u8 first = window_holds(&walk->strings, file->address, 1)
                   ? window_word(&walk->strings, file->address)
                   : word_at(file->address);
    return first == '<' || first == '(';
}

INLINE int end_interpreted(struct walk *walk, enum unwind_status ending)
{
    walk->interpreted.ending = ending;
    return WALK_OVER;
}

/* A call costs more than hashing this many, and all in one loop would be slow to verify. */
#define HASHED_WORDS 4

/* Returns whether that was all. */
INLINE long hash_words(const struct walk *walk, struct hashing *of)
{
    const u8 *copy = copy_in(&walk->strings, of->address);
#pragma unroll
    for (int i = 0; i < HASHED_WORDS; i++, of->address += 8, of->size -= 8) {
        u64 word = MEMBER(u64, copy, 8 * i);
        if (of->size < 8) {
            of->hash = mix(of->hash, word & ((1ull << of->size * 8) - 1));
            return 1;
        }
        of->hash = mix(of->hash, word);
    }
    return 0;
}

CALLBACK long hash_further_words(u32 index, struct walk **walk)
{
    return hash_words(*walk, &(*walk)->hashing);
}

/* Covers the size, and the first `most` bytes. */
VERIFIED_ONCE u64 hash_memory(struct walk *walk, u64 address, u64 size, u64 most)
{
    if (!walk)
        return 0;
    walk->hashing = (struct hashing){address, size < most ? size : most, mix(1, size)};
    if (!look_at(&walk->strings, address, walk->hashing.size, REACH_AROUND))
        return 0;
    struct walk *context = walk;
    if (!hash_words(walk, &walk->hashing))
        bpf_loop(CHUNK_WORDS / HASHED_WORDS, hash_further_words, &context, 0);
    return walk->hashing.hash;
}

/* The same hash, without a call for the usual name: short, and right after its header. */
INLINE u64 hash_name(struct walk *walk, u64 address, u64 size)
{
    if (size >= 8 * HASHED_WORDS || !window_holds(&walk->strings, address, size))
        return hash_memory(walk, address, size, CHUNK_BYTES);
    struct hashing of = {address, size, mix(1, size)};
    hash_words(walk, &of);
    return of.hash;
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
    if (read_memory(part->words, size, sending->address + part->offset))
        size = 0;
    u64 record_size = __builtin_offsetof(struct code_part, words) + size;
    sending->full = !send_record(part, record_size);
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
INLINE bool is_new_code(struct walk *walk, u64 address, u64 fingerprint, u32 first_line)
{
    u64 process = mix(walk->born, walk->stack.pid);
    walk->code.key = mix(mix(fingerprint, address), process);
    walk->code.first_line = first_line;
    /* Neighbours in the target are neighbours in the table, where a miss in the TLB is dear. */
    walk->interpreted.sent_index = (address / CODE_BYTES + process) % SENT_STACKS;
    u64 *sent = array_entry(&sent_stacks, walk->interpreted.sent_index);
    return sent && *sent != walk->code.key;
}

INLINE void remember_code(struct walk *walk)
{
    u64 *sent = array_entry(&sent_stacks, walk->interpreted.sent_index);
    if (sent)
        *sent = walk->code.key;
}

/* A frame of the code that `is_new_code` was last asked about. */
INLINE int push_interpreted(struct walk *walk, u64 position)
{
    if (walk->stack.depth >= MAX_INTERPRETED_DEPTH)
        return end_interpreted(walk, UNWIND_TOO_DEEP);
    if (position > UNKNOWN_POSITION)
        position = UNKNOWN_POSITION;
    push_frame(walk, FRAME_TAG(FRAME_INTERPRETED) | walk->code.key >> CODE_SHIFT << POSITION_BITS |
                         position);
    walk->interpreted.run_open = true;
    return WALK_ON;
}

/* The latest frame is the one that the interpreter's loop was called for. */
INLINE void end_run(struct walk *walk)
{
    *latest_frame(walk) |= FRAME_TAG(FRAME_ENDS_RUN);
    walk->hash = mix(walk->hash, FRAME_TAG(FRAME_ENDS_RUN));
    walk->interpreted.run_open = false;
}

/* Marks the latest native frame as a call of the loop of this walker's interpreter. */
INLINE void mark_loop_call(struct walk *walk, u32 walker)
{
    u64 *latest = latest_frame(walk);
    if (push_frame(walk, *latest))
        *latest = FRAME_TAG(FRAME_LOOP_CALL) | walk->states[walker].binary.module;
}
