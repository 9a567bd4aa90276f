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

enum {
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

/* False unless it is a string. */
INLINE bool locate_ruby_string(struct walk *walk, const struct ruby *rb, u64 string,
                               struct span *text)
{
    struct memory_window *strings = &walk->strings;
    if (!look_at(strings, string, RB_OBJECT_BYTES, REACH_AROUND))
        return false;
    u64 flags = window_word(strings, string);
    *text = (struct span){string + RB_STRING_TEXT, window_word(strings, string + RB_STRING_LENGTH)};
    if (flags & RB_USER1)
        text->address = window_word(strings, text->address);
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
    u64 flags = window_word(&walk->strings, path);
    if (RB_TYPE(flags) == RB_ARRAY)
        path = flags & RB_USER1 ? window_word(&walk->strings, path + RB_ARRAY_ITEMS)
                                : word_at(window_word(&walk->strings, path + RB_ARRAY_POINTER));
    return locate_ruby_string(walk, rb, path, text);
}

/* Of a `succ_index_table` in iseq.c: 9 positions to a word up to 54, then 512 to 80 bytes. */
INLINE u64 ruby_index_bytes(u64 positions)
{
    return positions <= 54 ? (positions + 8) / 9 * 8 : 48 + (positions - 54 + 511) / 512 * 80;
}

INLINE struct span ruby_lines(struct walk *walk, const struct ruby *rb, u64 body)
{
    u64 count = window_half_word(&walk->bodies, body + rb->body_line_count);
    return (struct span){window_word(&walk->bodies, body + rb->body_lines),
                         count * RB_LINE_ENTRY_BYTES};
}

VERIFIED_ONCE int send_ruby_code(struct walk *walk, const struct ruby *rb, u64 body)
{
    if (!walk || !rb)
        return 0;
    u64 path = window_word(&walk->bodies, body + RB_BODY_PATH),
        label = window_word(&walk->bodies, body + RB_BODY_LABEL);
    u64 index = window_word(&walk->bodies, body + rb->body_line_index);
    struct span span = ruby_lines(walk, rb, body);
    if (!send_part(walk, PART_LINES, &span))
        return 0;
    span = (struct span){index, index ? ruby_index_bytes(walk->interpreted.code_length) : 0};
    if (send_part(walk, PART_LINE_INDEX, &span) && locate_ruby_text(walk, rb, path, &span) &&
        send_part(walk, PART_FILE, &span) && locate_ruby_text(walk, rb, label, &span) &&
        send_part(walk, PART_NAME, &span))
        remember_code(walk);
    return 0;
}

enum {
    RUBY_KNOWN_CODE,
    RUBY_NEW_CODE,
    RUBY_NOT_CODE
};

VERIFIED_ONCE int identify_ruby_code(struct walk *walk, const struct ruby *rb, u64 body)
{
    if (!walk || !rb || !look_at(&walk->bodies, body, rb->body_line_index + 8, REACH_AROUND))
        return RUBY_NOT_CODE;
    struct interpreted *state = &walk->interpreted;
    state->instructions = window_word(&walk->bodies, body + RB_BODY_INSTRUCTIONS);
    state->code_length = window_half_word(&walk->bodies, body + RB_BODY_SIZE);
    u64 path = window_word(&walk->bodies, body + RB_BODY_PATH),
        label = window_word(&walk->bodies, body + RB_BODY_LABEL);
    u32 first_line =
        window_half_word(&walk->bodies, body + RB_BODY_FIRST_LINE) >> rb->first_line_is_fixnum;
    struct span lines = ruby_lines(walk, rb, body), text = {};

    if (path != state->file) {
        if (!locate_ruby_text(walk, rb, path, &text))
            return RUBY_NOT_CODE;
        state->file = path;
        state->file_hash = hash_memory(walk, text.address, text.size, CHUNK_BYTES);
        state->evaluated = is_evaluated(walk, &text);
    }
    if (!locate_ruby_string(walk, rb, label, &text))
        return RUBY_NOT_CODE;
    u64 fingerprint = mix(state->file_hash, state->code_length << 32 | first_line);
    fingerprint = mix(fingerprint, hash_memory(walk, text.address, text.size, CHUNK_BYTES));
    fingerprint = mix(mix(fingerprint, lines.address), lines.size ^ state->code);
    if (state->evaluated)
        fingerprint ^= hash_memory(walk, lines.address, lines.size, HASHED_TABLE_BYTES);
    return is_new_code(walk, body, fingerprint, first_line) ? RUBY_NEW_CODE : RUBY_KNOWN_CODE;
}

INLINE bool enter_ruby_code(struct walk *walk, const struct ruby *rb, u64 iseq)
{
    if (!look_at(&walk->codes, iseq, RB_ISEQ_BODY + 8, REACH_AROUND) ||
        !RB_IS_ISEQ(window_word(&walk->codes, iseq)))
        return false;
    walk->interpreted.code = iseq;
    u64 body = window_word(&walk->codes, iseq + RB_ISEQ_BODY);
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
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    struct ruby_frame frame = {
        .pc = window_word(window, at),
        .iseq = window_word(window, at + __builtin_offsetof(struct ruby_frame, iseq)),
        .environment = window_word(window, at + __builtin_offsetof(struct ruby_frame, environment)),
    };
    state->frame += rb->frame_bytes;
    if (!frame.iseq)
        return WALK_ON;
    /* Environments are on a stack that grows upwards, until a closure takes them. */
    if (!look_at(&walk->values, frame.environment, sizeof(u64), REACH_BACK))
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    u64 flags = window_word(&walk->values, frame.environment);
    if (flags & RB_FRAME_OF_C)
        return WALK_ON;
    if (frame.iseq != state->code && !enter_ruby_code(walk, rb, frame.iseq))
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
