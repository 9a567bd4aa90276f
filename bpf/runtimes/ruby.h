/* CRuby's frames. ebpfprof/runtimes/ruby/driver.py supplies the offsets. */
#pragma once

#include "unwind/interpreted.h"

#define RUBY_WALKER 1

struct ruby {
    u64 module_id;  /* the ELF address of its number for thread-local storage; 0 in a program */
    u64 loop_start; /* rb_vm_exec, as a frame */
    u64 loop_size;
    u16 first_slot, slot_count; /* the thread-local words that may hold the execution context */
    u16 vector_entry_bytes;     /* of the C library's table of thread-local blocks */
    u16 frame_bytes;
    u16 gvl, gvl_bytes, gvl_queue; /* in a ractor */
    u8 thread_queue_node;
    u8 body_lines, body_line_count, body_line_index;
    bool short_length_in_flags;
    bool first_line_is_fixnum;
};
EXPORT(struct, ruby);

/* What is the same in every supported version, from vm_core.h and the public headers. */
struct ruby_context {
    u64 stack, stack_words, frame;
};

struct ruby_frame {
    u64 pc, sp, iseq, self, environment;
};

enum {
    RB_CONTEXT_THREAD = 48,
    RB_THREAD_RACTOR = 24,
    RB_OBJECT_BYTES = 40,
    RB_ISEQ_BODY = 16,
    RB_ARRAY_ITEMS = 16, /* if it is embedded */
    RB_ARRAY_POINTER = 32,
    RB_STRING_LENGTH = 16,
    RB_STRING_TEXT = 24, /* or the pointer to it */
    RB_BODY_SIZE = 4,
    RB_BODY_INSTRUCTIONS = 8,
    RB_BODY_PATH = 64,
    RB_BODY_LABEL = 80,
    RB_BODY_FIRST_LINE = 88,
    RB_LINE_ENTRY_BYTES = 12,
};
#define RB_TYPE(flags) ((flags)&0x1f)
#define RB_STRING 0x05
#define RB_ARRAY 0x07
#define RB_IS_ISEQ(flags) (((flags)&0xf01f) == 0x701a)
#define RB_USER1 (1 << 13) /* an array is embedded; a string is not */
#define RB_FRAME_KIND 0x7fff0001
#define RB_DUMMY_FRAME 0x79990001
#define RB_FRAME_FINISH 0x20
#define RB_FRAME_OF_C 0x80
#define THREAD_VECTOR 8             /* in the control block that the thread pointer points at */
#define STATIC_TLS_BYTES (16 << 10) /* this far below the thread pointer is the thread's own */
#define RB_MAX_STACK_WORDS (1 << 28)

struct ruby_walk {
    struct walk *walk;
    const struct ruby *rb;
    u64 slots;
};

/* Sets the walk up if the thread-local word at `slot` points at what could be a context. */
VERIFIED_ONCE int enter_ruby_context(struct walk *walk, const struct ruby *rb, u64 slot)
{
    struct ruby_context context;
    u64 address = word_at(slot);
    if (!walk || !rb || address < PAGE_SIZE || address >> ADDRESS_BITS ||
        read_memory(&context, sizeof(context), address))
        return false;
    u64 end = context.stack + context.stack_words * 8;
    if (context.stack_words > RB_MAX_STACK_WORDS || context.frame <= context.stack ||
        context.frame >= end)
        return false;
    if ((end - context.frame) % rb->frame_bytes) {
        walk->interpreted.ending = UNWIND_RUNTIME_ERROR;
        return false;
    }
    walk->interpreted.context = address;
    walk->interpreted.frame = context.frame;
    walk->interpreted.outer = end - rb->frame_bytes;
    return true;
}

CALLBACK long try_ruby_slot(u32 index, struct ruby_walk *of)
{
    struct interpreted *state = &of->walk->interpreted;
    u64 slot = of->slots + index * 8;
    if (!enter_ruby_context(of->walk, of->rb, slot))
        return 0;
    /* The outermost frame is a dummy, which gives a known value to check the frames' size by. */
    u64 flags = word_at(word_at(state->outer + __builtin_offsetof(struct ruby_frame, environment)));
    if ((flags & RB_FRAME_KIND) != RB_DUMMY_FRAME) {
        state->ending = UNWIND_RUNTIME_ERROR;
        state->outer = state->context = 0;
        return 0;
    }
    state->ending = UNWIND_COMPLETE;
    /* A block that dlopen gave the thread may pass to another when the thread ends. */
    if (thread_pointer() - slot <= STATIC_TLS_BYTES)
        cache_put(&thread_states, thread_key(of->walk), slot);
    return 1;
}

VERIFIED_ONCE int find_ruby_context(struct walk *walk, const struct ruby *rb)
{
    if (!walk || !rb)
        return 0;
    u64 slot = cache_get(&thread_states, thread_key(walk), 0);
    if (slot && enter_ruby_context(walk, rb, slot))
        return 0;
    u64 module = rb->module_id ? word_at(walk->interpreted.bias + rb->module_id) : 1;
    u64 vector = word_at(thread_pointer() + THREAD_VECTOR);
    u64 block = word_at(vector + module * rb->vector_entry_bytes);
    struct ruby_walk of = {walk, rb, block + rb->first_slot * 8};
    if (block >= PAGE_SIZE && !(block >> ADDRESS_BITS))
        bpf_loop(rb->slot_count, try_ruby_slot, &of, 0);
    return 0;
}

/* False unless it is a string. */
INLINE bool locate_ruby_string(struct walk *walk, const struct ruby *rb, u64 string,
                               struct span *text)
{
    if (!look_at(&walk->strings, string, RB_OBJECT_BYTES, REACH_AROUND))
        return false;
    const u8 *copy = copy_in(&walk->strings, string);
    u64 flags = MEMBER(u64, copy, 0);
    *text = (struct span){string + RB_STRING_TEXT, MEMBER(u64, copy, RB_STRING_LENGTH)};
    if (flags & RB_USER1)
        text->address = MEMBER(u64, copy, RB_STRING_TEXT);
    else if (rb->short_length_in_flags)
        *text = (struct span){string + RB_STRING_LENGTH, flags >> 14 & 31};
    return RB_TYPE(flags) == RB_STRING;
}

/* Of a string, or of an array that starts with one, as a path with a real path is. */
VERIFIED_ONCE int locate_ruby_text(struct walk *walk, const struct ruby *rb, u64 path,
                                   struct span *text)
{
    if (!walk || !rb || !text || !look_at(&walk->strings, path, RB_OBJECT_BYTES, REACH_AROUND))
        return false;
    const u8 *copy = copy_in(&walk->strings, path);
    u64 flags = MEMBER(u64, copy, 0);
    if (RB_TYPE(flags) == RB_ARRAY)
        path = flags & RB_USER1 ? MEMBER(u64, copy, RB_ARRAY_ITEMS)
                                : word_at(MEMBER(u64, copy, RB_ARRAY_POINTER));
    return locate_ruby_string(walk, rb, path, text);
}

/* Of a `succ_index_table` in iseq.c: 9 positions to a word up to 54, then 512 to 80 bytes. */
INLINE u64 ruby_index_bytes(u64 positions)
{
    return positions <= 54 ? (positions + 8) / 9 * 8 : 48 + (positions - 54 + 511) / 512 * 80;
}

INLINE struct span ruby_lines(const struct ruby *rb, const u8 *body)
{
    u64 count = MEMBER(u32, body, rb->body_line_count);
    return (struct span){MEMBER(u64, body, rb->body_lines), count * RB_LINE_ENTRY_BYTES};
}

VERIFIED_ONCE int send_ruby_code(struct walk *walk, const struct ruby *rb, u64 body)
{
    if (!walk || !rb)
        return 0;
    const u8 *copy = copy_in(&walk->bodies, body);
    struct span span = ruby_lines(rb, copy);
    if (!send_part(walk, PART_LINES, &span))
        return 0;
    u64 index = MEMBER(u64, copy, rb->body_line_index);
    span = (struct span){index, index ? ruby_index_bytes(walk->interpreted.code_length) : 0};
    if (send_part(walk, PART_LINE_INDEX, &span) &&
        locate_ruby_text(walk, rb, MEMBER(u64, copy, RB_BODY_PATH), &span) &&
        send_part(walk, PART_FILE, &span) &&
        locate_ruby_text(walk, rb, MEMBER(u64, copy, RB_BODY_LABEL), &span) &&
        send_part(walk, PART_NAME, &span))
        remember_code(walk);
    return 0;
}

enum {
    RUBY_KNOWN_CODE,
    RUBY_NEW_CODE,
    RUBY_NOT_CODE
};

VERIFIED_ONCE int enter_ruby_file(struct walk *walk, const struct ruby *rb, u64 path)
{
    struct span text = {};
    if (!walk || !locate_ruby_text(walk, rb, path, &text))
        return false;
    walk->interpreted.file = path;
    walk->interpreted.file_hash = hash_memory(walk, text.address, text.size, CHUNK_BYTES);
    walk->interpreted.evaluated = is_evaluated(walk, &text);
    return true;
}

INLINE int identify_ruby_code(struct walk *walk, const struct ruby *rb, u64 body)
{
    if (!look_at(&walk->bodies, body, rb->body_line_index + 8, REACH_AROUND))
        return RUBY_NOT_CODE;
    struct interpreted *state = &walk->interpreted;
    const u8 *copy = copy_in(&walk->bodies, body);
    state->instructions = MEMBER(u64, copy, RB_BODY_INSTRUCTIONS);
    state->code_length = MEMBER(u32, copy, RB_BODY_SIZE);
    u64 path = MEMBER(u64, copy, RB_BODY_PATH);
    struct span label;
    if ((path != state->file && !enter_ruby_file(walk, rb, path)) ||
        !locate_ruby_string(walk, rb, MEMBER(u64, copy, RB_BODY_LABEL), &label))
        return RUBY_NOT_CODE;
    u64 fingerprint = mix(state->file_hash, hash_name(walk, label.address, label.size));
    u32 first_line = MEMBER(u32, copy, RB_BODY_FIRST_LINE) >> rb->first_line_is_fixnum;
    struct span lines = ruby_lines(rb, copy);
    fingerprint = mix(fingerprint, state->code_length << 32 | first_line);
    fingerprint = mix(mix(fingerprint, lines.address), lines.size ^ state->code);
    if (state->evaluated)
        fingerprint ^= hash_memory(walk, lines.address, lines.size, HASHED_TABLE_BYTES);
    return is_new_code(walk, body, fingerprint, first_line) ? RUBY_NEW_CODE : RUBY_KNOWN_CODE;
}

INLINE bool enter_ruby_code(struct walk *walk, const struct ruby *rb, u64 iseq)
{
    if (!look_at(&walk->codes, iseq, RB_ISEQ_BODY + 8, REACH_AROUND))
        return false;
    const u8 *copy = copy_in(&walk->codes, iseq);
    if (!RB_IS_ISEQ(MEMBER(u64, copy, 0)))
        return false;
    walk->interpreted.code = iseq;
    u64 body = MEMBER(u64, copy, RB_ISEQ_BODY);
    int found = identify_ruby_code(walk, rb, body);
    if (found == RUBY_NEW_CODE)
        send_ruby_code(walk, rb, body);
    return found != RUBY_NOT_CODE;
}

INLINE int ruby_step(struct walk *walk, const struct ruby *rb)
{
    if (walk->interpreted.frame >= walk->interpreted.outer)
        return WALK_OVER;
    struct interpreted *state = &walk->interpreted;
    struct memory_window *window = &walk->window;
    u64 at = state->frame;
    if (!look_at(window, at, sizeof(struct ruby_frame), REACH_AHEAD))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    const struct ruby_frame *frame = (const void *)copy_in(window, at);
    state->frame += rb->frame_bytes;
    if (!frame->iseq)
        return WALK_ON;
    /* Environments are on a stack that grows upwards, until a closure takes them. */
    if (!look_at(&walk->values, frame->environment, sizeof(u64), REACH_BACK))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    u64 flags = MEMBER(u64, copy_in(&walk->values, frame->environment), 0);
    if (flags & RB_FRAME_OF_C)
        return WALK_ON;
    if (frame->iseq != state->code && !enter_ruby_code(walk, rb, frame->iseq))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    /* Code from a JIT compiler does not always keep the pc. */
    u64 position = (frame->pc - state->instructions) / 8;
    if (push_interpreted(walk, position > state->code_length ? UNKNOWN_POSITION : position))
        return WALK_OVER;
    if (flags & RB_FRAME_FINISH)
        end_run(walk);
    return WALK_ON;
}

CALLBACK long next_ruby_frame(u32 index, struct ruby_walk *of)
{
    return is_over(ruby_step(of->walk, of->rb));
}

/* rb_vm_exec, as frames. */
#define RUBY_LOOP(walk) WALKER_STATE(struct range, walk, RUBY_WALKER)

INLINE void read_ruby_frames(struct walk *walk, const void *settings)
{
    struct ruby_walk of = {walk, settings};
    *RUBY_LOOP(walk) = (struct range){of.rb->loop_start, of.rb->loop_size};
    find_ruby_context(walk, of.rb);
    bpf_loop(4 * MAX_FRAMES, next_ruby_frame, &of, 0);
}

INLINE void mark_ruby_call(struct walk *walk)
{
    if (in_range(*RUBY_LOOP(walk), *latest_frame(walk)))
        mark_loop_call(walk, RUBY_WALKER);
}

/* YJIT pushes three registers, the base last, when C enters its code, and calls within that code by
 * jumps. It is entered from the interpreter's loop, or from code close to that. */
#define YJIT_PUSHED_BYTES 24
#define NEAR_THE_LOOP (256 << 10)

VERIFIED_ONCE int leave_yjit(struct walk *walk)
{
    if (!walk || !RUBY_LOOP(walk)->size)
        return false;
    u64 sp = walk->registers[REGISTER_SP], caller = 0;
    u64 loop = walk->states[RUBY_WALKER].binary.bias +
               RUBY_LOOP(walk)->start % (1ull << FRAME_ADDRESS_BITS);
    if (!read_word(sp + YJIT_PUSHED_BYTES, &caller) ||
        caller - loop + NEAR_THE_LOOP > 2 * NEAR_THE_LOOP)
        return false;
    walk->pc = caller;
    walk->registers[REGISTER_SP] = sp + YJIT_PUSHED_BYTES + sizeof(caller);
    walk->registers[REGISTER_BASE] = sp;
    walk->known = (walk->known & TRACKED_REGISTERS) | BIT(REGISTER_BASE);
    walk->spilled |= BIT(REGISTER_BASE);
    return true;
}

INLINE int leave_ruby_code(struct walk *walk)
{
    return !is_in_file(walk->site.frame) && leave_yjit(walk) ? WALK_ON : WALK_DECLINED;
}

/* Of a node or the head of a circular list. A node that was never used is zero. */
INLINE bool is_linked(u64 node)
{
    u64 next = word_at(node);
    return next && next != node;
}

/* Each ractor has a GVL. A thread in its queue waits on a condition variable of its own, which it
 * also sleeps on for other reasons. */
INLINE bool belongs_to_gvl(struct walk *walk, const void *settings, u64 address, bool waiting)
{
    const struct ruby *rb = settings;
    if (!walk->interpreted.context)
        find_ruby_context(walk, rb);
    if (!walk->interpreted.context)
        return false;
    u64 thread = word_at(walk->interpreted.context + RB_CONTEXT_THREAD);
    u64 ractor = word_at(thread + RB_THREAD_RACTOR);
    return address - ractor - rb->gvl < rb->gvl_bytes ||
           (waiting && is_linked(thread + rb->thread_queue_node) &&
            is_linked(ractor + rb->gvl_queue));
}

DEFINE_WALKER(ruby, RUBY_WALKER, .begin = read_ruby_frames, .step = leave_ruby_code,
              .after_step = mark_ruby_call, .is_global_lock = belongs_to_gvl);
