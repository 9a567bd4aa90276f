/* CPython's frames. */
#pragma once

#include "runtimes/cpython/generated.h"
#include "runtimes/cpython/gil.h"
#include "runtimes/cpython/states.h"

/* Offsets that are the same in every supported version. */
enum {
    PY_TYPE = 8,
    PY_SIZE = 16,
    PY_STRING_HASH = 24,
    PY_STRING_STATE = 32,
    PY_STRING_BYTES = 40,
    PY_BYTES_DATA = 32,
};
#define PY_COMPACT (1 << 5)
#define PY_ASCII (1 << 6)

VERIFIED_ONCE int locate_python_text(struct walk *walk, const struct python *py, u64 string,
                                     struct span *text)
{
    if (!walk || !py || !text)
        return 0;
    *text = (struct span){};
    if (!look_at(&walk->strings, string, PY_STRING_BYTES, REACH_AROUND))
        return 0;
    const u8 *copy = copy_in(&walk->strings, string);
    u32 state = MEMBER(u32, copy, PY_STRING_STATE);
    text->address = string + (state & PY_ASCII ? py->ascii_text : py->wide_text);
    text->width = state >> 2 & 7;
    if (state & PY_COMPACT)
        text->size = MEMBER(u64, copy, PY_SIZE) * text->width;
    return 0;
}

INLINE u64 hash_python_text(struct walk *walk, const struct python *py, u64 string,
                            struct span *text)
{
    locate_python_text(walk, py, string, text);
    return hash_memory(walk, text->address, text->size, CHUNK_BYTES);
}

/* A string that has been used as a key knows its hash. */
INLINE u64 hash_python_name(struct walk *walk, const struct python *py, u64 name, struct span *text)
{
    if (!look_at(&walk->strings, name, PY_STRING_BYTES, REACH_AROUND))
        return 0;
    u64 hash = MEMBER(u64, copy_in(&walk->strings, name), PY_STRING_HASH);
    return hash == -1 ? hash_python_text(walk, py, name, text) : hash;
}

VERIFIED_ONCE int send_python_code(struct walk *walk, const struct python *py)
{
    if (!walk || !py)
        return 0;
    const u8 *code = copy_in(&walk->codes, walk->interpreted.code);
    u64 lines = MEMBER(u64, code, py->code_lines);
    struct span span = {lines + PY_BYTES_DATA, word_at(lines + PY_SIZE)};
    if (!send_part(walk, PART_LINES, &span))
        return 0;
    locate_python_text(walk, py, MEMBER(u64, code, py->code_file), &span);
    if (!send_part(walk, PART_FILE, &span))
        return 0;
    locate_python_text(walk, py, MEMBER(u64, code, py->code_name), &span);
    if (send_part(walk, PART_NAME, &span))
        remember_code(walk);
    return 0;
}

enum {
    PYTHON_CODE,
    PYTHON_NEW_CODE,
    PYTHON_SHIM,
    PYTHON_NOT_CODE
};

INLINE int identify_python_code(struct walk *walk, const struct python *py, u64 code)
{
    if (!look_at(&walk->codes, code, py->code_lines + 8, REACH_AROUND))
        return PYTHON_NOT_CODE;
    struct interpreted *state = &walk->interpreted;
    const u8 *copy = copy_in(&walk->codes, code);
    if (MEMBER(u64, copy, PY_TYPE) != state->bias + py->code_type)
        return PYTHON_NOT_CODE;
    u64 name = MEMBER(u64, copy, py->code_name);
    u64 file = MEMBER(u64, copy, py->code_file);
    u64 lines = MEMBER(u64, copy, py->code_lines);
    u32 first_line = MEMBER(u32, copy, py->code_first_line);
    /* Since 3.13 a call of a class has a frame of the interpreter's own under __init__. */
    if (!first_line && name == file)
        return PYTHON_SHIM;
    state->code = code;
    state->code_length = MEMBER(u64, copy, PY_SIZE);

    /* Since 3.12 each code object has a number of its own. */
    u64 version = py->code_version ? MEMBER(u32, copy, py->code_version) : 0;
    u64 fingerprint = mix(mix(1, file), version << 32 | first_line);
    if (!version) {
        struct span text = {};
        if (file != state->file) {
            state->file = file;
            state->file_hash = hash_python_text(walk, py, file, &text);
            state->evaluated = is_evaluated(walk, &text);
        }
        fingerprint = mix(mix(fingerprint ^ state->file_hash, lines), state->code_length);
        fingerprint = mix(fingerprint, hash_python_name(walk, py, name, &text));
        if (state->evaluated)
            fingerprint ^= hash_memory(walk, lines + PY_BYTES_DATA, word_at(lines + PY_SIZE),
                                       HASHED_TABLE_BYTES);
    }
    return is_new_code(walk, code, fingerprint, first_line) ? PYTHON_NEW_CODE : PYTHON_CODE;
}

INLINE int go_on_after_run(struct walk *walk, const struct python *py)
{
    if (PY_THREAD(walk)->count > 1)
        leave_python_run(walk, py);
    return WALK_ON;
}

INLINE int python_step(struct walk *walk, const struct python *py)
{
    struct interpreted *state = &walk->interpreted;
    u64 frame = state->frame;
    if (!frame)
        return WALK_OVER;
    const u8 *copy = read_python_frame(walk, py, frame);
    if (!copy)
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    state->frame = MEMBER(u64, copy, py->frame_previous);
    u64 code = MEMBER(u64, copy, py->frame_code) & -8; /* 3.14 has tags in the low bits */
    u64 position = MEMBER(u64, copy, py->frame_position);
    bool ends_run = py->minor == 10 || (py->minor == 11 && MEMBER(u8, copy, py->frame_entry));
    if (is_entry_from_c(py, copy)) {
        if (state->run_open) {
            end_run(walk);
            push_anchor(walk, frame);
        }
        return go_on_after_run(walk, py);
    }

    int found = code == state->code ? PYTHON_CODE : identify_python_code(walk, py, code);
    if (found == PYTHON_SHIM)
        return WALK_ON;
    if (found == PYTHON_NEW_CODE)
        send_python_code(walk, py);
    /* The instruction's index plus 1, as the index is -1 before the first. */
    position = py->minor == 10 ? (u32)(position + 1) : (position + 2 - code - py->code_size) / 2;
    if (found == PYTHON_NOT_CODE || (py->minor > 10 && position > state->code_length + 1))
        return end_interpreted(walk, UNWIND_RUNTIME_ERROR);
    if (push_interpreted(walk, position) != WALK_ON)
        return WALK_OVER;
    if (!ends_run)
        return WALK_ON;
    end_run(walk);
    return go_on_after_run(walk, py);
}

CALLBACK long next_python_frame(u32 index, struct python_walk *of)
{
    return is_over(python_step(of->walk, of->py));
}

INLINE void describe_python(struct walk *walk, const struct python *py)
{
    struct python_calls *calls = PY_CALLS(walk);
    calls->loop[0] = (struct range){py->loop_start, py->loop_size};
    calls->loop[1] = (struct range){py->cold_start, py->cold_size};
    calls->generated_frames = py->generated_frames;
    calls->jit_entry_bytes = py->jit_entry_bytes;
    calls->anchor = NO_ANCHOR;
    calls->unexplained.size = calls->anchor_link = calls->next_anchor = 0;
    PY_THREAD(walk)->count = PY_THREAD(walk)->passed = 0;
}

/* Since 3.13 only a state's own walk tells on which thread it runs. */
VERIFIED_ONCE int confirm_guess(struct walk *walk, const struct python *py)
{
    if (!walk || !py || walk->interpreted.ending == UNWIND_RUNTIME_ERROR)
        return false;
    /* A stack that is too deep may have been cut within its first run. */
    PY_THREAD(walk)->next = (struct python_cursor){walk->interpreted.frame, PY_CALLS(walk)->anchor};
    if (PY_CALLS(walk)->anchor == NO_ANCHOR)
        find_entry_frame(walk, py);
    return is_own_anchor(walk, PY_THREAD(walk)->next.anchor);
}

INLINE void read_python_frames(struct walk *walk, const void *settings)
{
    struct python_walk of = {walk, settings};
    struct interpreted *state = &walk->interpreted;
    describe_python(walk, of.py);
    find_own_stack(walk);
    if (walk->repeated) {
        search_python_states(walk, of.py);
    } else {
        PY_CALLS(walk)->missed.size = 0;
        guess_python_state(walk, of.py);
    }
    if (enter_python_states(walk, of.py)) {
        bpf_loop(2 * MAX_FRAMES, next_python_frame, &of, 0);
        if (!walk->repeated && !confirm_guess(walk, of.py)) {
            cache_put(&thread_states, thread_key(walk), 0);
            state->code = 0;
            state->ending = UNWIND_COMPLETE;
        }
    }
    PY_CALLS(walk)->found_code = state->code;
    PY_CALLS(walk)->too_deep = state->ending == UNWIND_TOO_DEEP;
    /* Then the frames are dropped, and the anchors among them. */
    if (!state->code || state->ending == UNWIND_RUNTIME_ERROR)
        PY_CALLS(walk)->anchor = NO_ANCHOR;
}

DEFINE_WALKER(python, PYTHON_WALKER, .begin = read_python_frames, .step = leave_python_code,
              .after_step = mark_python_call, .wants_repeat = missed_python_state,
              .finish = mark_outer_calls, .is_global_lock = is_gil);
