/* CRuby's frames. ebpfprof/runtimes/ruby.py supplies the offsets. */
#pragma once

#include "interpreted.h"

struct ruby {
    u64 module_id;  /* the ELF address of its number for thread-local storage; 0 in a program */
    u64 loop_start; /* rb_vm_exec, as a frame */
    u64 loop_size;
    u16 first_slot, slot_count; /* the thread-local words that may hold the execution context */
    u16 vector_entry_bytes;     /* of the C library's table of thread-local blocks */
    u16 frame_bytes;
    u16 body_lines, body_line_count, body_line_index;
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

struct ruby_object {
    u64 flags, class, words[3];
};

enum {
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
#define THREAD_VECTOR 8 /* in the control block that the thread pointer points at */
#define RB_MAX_STACK_WORDS (1 << 28)

struct ruby_walk {
    struct walk *walk;
    const struct ruby *rb;
    u64 slots;
};

CALLBACK long try_ruby_context(u32 index, struct ruby_walk *of)
{
    struct ruby_context context;
    u64 address = word_at(of->slots + index * 8);
    if (address < PAGE_SIZE || address >> ADDRESS_BITS ||
        bpf_probe_read_user(&context, sizeof(context), address))
        return 0;
    u64 end = context.stack + context.stack_words * 8;
    if (context.stack_words > RB_MAX_STACK_WORDS || context.frame <= context.stack ||
        context.frame >= end)
        return 0;
    /* The outermost frame is a dummy, which gives a known value to check the frames' size by. */
    u64 outermost = end - of->rb->frame_bytes;
    u64 flags = word_at(word_at(outermost + __builtin_offsetof(struct ruby_frame, environment)));
    struct interpreted *state = &of->walk->interpreted;
    if ((flags & RB_FRAME_KIND) != RB_DUMMY_FRAME || (end - context.frame) % of->rb->frame_bytes) {
        state->ending = ENDING_RUNTIME_ERROR;
        return 0;
    }
    state->frame = context.frame;
    state->outer = outermost;
    state->ending = ENDING_COMPLETE;
    return 1;
}

/* False unless it is a string, or an array that starts with one, as a path with a real path is. */
VERIFIED_ONCE int locate_ruby_string(const struct ruby *rb, u64 string, struct span *text)
{
    struct ruby_object object;
    bpf_probe_read_user(&object, sizeof(object), string);
    if (RB_TYPE(object.flags) == RB_ARRAY) {
        string = object.flags & RB_USER1 ? object.words[0] : word_at(object.words[2]);
        bpf_probe_read_user(&object, sizeof(object), string);
    }
    if (!rb || !text || RB_TYPE(object.flags) != RB_STRING)
        return false;
    if (object.flags & RB_USER1)
        *text = (struct span){object.words[1], object.words[0]};
    else if (rb->short_length_in_flags)
        *text = (struct span){string + 16, object.flags >> 14 & 31};
    else
        *text = (struct span){string + 24, object.words[0]};
    return true;
}

/* Of a `succ_index_table` in iseq.c: 9 positions to a word up to 54, then 512 to 80 bytes. */
INLINE u64 ruby_index_bytes(u64 positions)
{
    return positions <= 54 ? (positions + 8) / 9 * 8 : 48 + (positions - 54 + 511) / 512 * 80;
}

VERIFIED_ONCE int identify_ruby_code(struct walk *walk, const struct ruby *rb, u64 iseq)
{
    if (!walk || !rb || !load(walk, iseq, 24) || !RB_IS_ISEQ(loaded(walk, 0)) ||
        !load(walk, loaded(walk, 16), rb->body_line_index + 8))
        return false;
    struct interpreted *state = &walk->interpreted;
    state->code = iseq;
    state->instructions = loaded(walk, RB_BODY_INSTRUCTIONS);
    state->code_length = LOADED(u32, walk, RB_BODY_SIZE);
    u64 path = loaded(walk, RB_BODY_PATH), label = loaded(walk, RB_BODY_LABEL);
    u64 lines = loaded(walk, rb->body_lines), index = loaded(walk, rb->body_line_index);
    u64 lines_size = (u64)LOADED(u32, walk, rb->body_line_count) * RB_LINE_ENTRY_BYTES;
    u32 first_line = LOADED(u32, walk, RB_BODY_FIRST_LINE) >> rb->first_line_is_fixnum;

    struct span span = {};
    if (path != state->file) {
        if (!locate_ruby_string(rb, path, &span))
            return false;
        state->file = path;
        state->evaluated = is_evaluated(&span);
        state->file_hash = hash_memory(walk, span.address, span.size, CHUNK_BYTES);
    }
    if (!locate_ruby_string(rb, label, &span))
        return false;
    u64 fingerprint = mix(mix(state->file_hash, first_line), state->code_length);
    fingerprint = mix(fingerprint, hash_memory(walk, span.address, span.size, CHUNK_BYTES));
    fingerprint = mix(mix(fingerprint, lines), lines_size);
    if (state->evaluated)
        fingerprint = mix(fingerprint, hash_memory(walk, lines, lines_size, HASHED_TABLE_BYTES));
    if (!is_new_code(walk, mix(fingerprint, iseq), first_line))
        return true;

    span = (struct span){lines, lines_size};
    if (!send_part(walk, PART_LINES, &span))
        return true;
    span = (struct span){index, index ? ruby_index_bytes(state->code_length) : 0};
    if (send_part(walk, PART_LINE_INDEX, &span) && locate_ruby_string(rb, path, &span) &&
        send_part(walk, PART_FILE, &span) && locate_ruby_string(rb, label, &span) &&
        send_part(walk, PART_NAME, &span))
        remember_code(walk);
    return true;
}

INLINE int ruby_step(struct walk *walk, const struct ruby *rb)
{
    if (walk->interpreted.frame >= walk->interpreted.outer)
        return WALK_OVER;
    struct interpreted *state = &walk->interpreted;
    u64 at = state->frame, end = at + sizeof(walk->window);
    if (!in_window(walk, at, sizeof(struct ruby_frame), at,
                   end < state->outer ? end : state->outer))
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    struct ruby_frame frame = {
        .pc = window_word(walk, at),
        .iseq = window_word(walk, at + __builtin_offsetof(struct ruby_frame, iseq)),
        .environment = window_word(walk, at + __builtin_offsetof(struct ruby_frame, environment)),
    };
    state->frame += rb->frame_bytes;
    if (!frame.iseq)
        return WALK_ON;
    u64 flags = word_at(frame.environment);
    if (flags & RB_FRAME_OF_C)
        return WALK_ON;
    if (frame.iseq != state->code && !identify_ruby_code(walk, rb, frame.iseq))
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    /* Code from a JIT compiler does not always keep the pc. */
    u64 position = (frame.pc - state->instructions) / 8;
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

INLINE void walk_ruby(struct walk *walk, const struct ruby *rb)
{
    struct interpreted *state = &walk->interpreted;
    u64 module = rb->module_id ? word_at(state->bias + rb->module_id) : 1;
    u64 vector = word_at(THREAD_POINTER(bpf_get_current_task_btf()) + THREAD_VECTOR);
    u64 block = word_at(vector + module * rb->vector_entry_bytes);
    struct ruby_walk of = {walk, rb, block + rb->first_slot * 8};
    bpf_loop(block < PAGE_SIZE || block >> ADDRESS_BITS ? 0 : rb->slot_count, try_ruby_context, &of,
             0);
    bpf_loop(4 * MAX_FRAMES, next_ruby_frame, &of, 0);
    state->loop_start = rb->loop_start;
    state->loop_size = rb->loop_size;
}
