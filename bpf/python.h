/* CPython's frames. ebpfprof/runtimes/cpython/ supplies the offsets. */
#pragma once

#include "interpreted.h"

struct python {
    u64 runtime;   /* the ELF address of _PyRuntime */
    u64 code_type; /* and of PyCode_Type */
    u16 minor;
    u16 first_interpreter, next_interpreter, first_thread;
    u16 next_thread, thread_interpreter, thread_id, thread_frame, thread_cframe;
    u16 cframe_frame, cframe_previous;
    u8 frame_previous, frame_code, frame_position, frame_entry, frame_bytes;
    u8 code_name, code_file, code_lines, code_first_line, code_version, code_size;
    u16 ascii_text, wide_text;
};
EXPORT(struct, python);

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
/* From this `owner` on, a frame only stands for an entry from C, and lies on the native stack. */
#define PY_OWNED_BY_C 3
#define PY_MAX_THREADS 4096

struct python_walk {
    struct walk *walk;
    const struct python *py;
};

/* Of the thread state that `enter_python_thread` read last. */
INLINE u64 thread_word(const struct walk *walk, u64 offset)
{
    u64 index = offset / 8;
    OPAQUE(index);
    return walk->code.words[index % CHUNK_WORDS];
}

/* Sets the walk up if this thread state is the running thread's, and has a frame. */
VERIFIED_ONCE int enter_python_thread(struct walk *walk, const struct python *py, u64 thread)
{
    if (!walk || !py)
        return false;
    /* pthread_self() is the thread pointer, in glibc and in musl. */
    u64 size = py->thread_id + 8;
    OPAQUE(size);
    if (size > CHUNK_BYTES || bpf_probe_read_user(walk->code.words, size, thread) ||
        thread_word(walk, py->thread_id) != THREAD_POINTER(bpf_get_current_task_btf()))
        return false;
    struct interpreted *state = &walk->interpreted;
    u64 cframe = thread_word(walk, py->thread_cframe);
    state->frame =
        py->thread_frame ? thread_word(walk, py->thread_frame) : word_at(cframe + py->cframe_frame);
    /* Before 3.12 each call of the loop links a `cframe` on its native stack into a list. */
    if (py->minor < 12) {
        state->anchor = cframe;
        state->anchor_link = py->cframe_previous;
    }
    return state->frame != 0;
}

struct python_search {
    struct python_walk of;
    u64 interpreter;
    u64 thread;
};

CALLBACK long try_python_thread(u32 index, struct python_search *search)
{
    struct walk *walk = search->of.walk;
    const struct python *py = search->of.py;
    if (!search->thread) {
        search->interpreter = word_at(search->interpreter + py->next_interpreter);
        if (!search->interpreter)
            return 1;
        search->thread = word_at(search->interpreter + py->first_thread);
        return 0;
    }
    if (enter_python_thread(walk, py, search->thread))
        return 1;
    /* The first thread is checked against a known value. A later one may just have ended. */
    if (thread_word(walk, py->thread_interpreter) != search->interpreter) {
        walk->interpreted.ending = index ? ENDING_COMPLETE : ENDING_RUNTIME_ERROR;
        return 1;
    }
    search->thread = thread_word(walk, py->next_thread);
    return 0;
}

VERIFIED_ONCE int find_python_thread(struct walk *walk, const struct python *py)
{
    if (!walk || !py)
        return false;
    u64 key = thread_key(walk), thread = recall_thread(key);
    if (thread && enter_python_thread(walk, py, thread))
        return true;

    u64 first = word_at(walk->interpreted.bias + py->runtime + py->first_interpreter);
    if (!first)
        return false;
    struct python_search search = {{walk, py}, first};
    if (bpf_probe_read_user(&search.thread, sizeof(search.thread), first + py->first_thread)) {
        walk->interpreted.ending = ENDING_RUNTIME_ERROR;
        return false;
    }
    bpf_loop(PY_MAX_THREADS, try_python_thread, &search, 0);
    if (!walk->interpreted.frame)
        return false;
    remember_thread(key, search.thread);
    return true;
}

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

INLINE int python_step(struct walk *walk, const struct python *py)
{
    struct interpreted *state = &walk->interpreted;
    struct memory_window *window = &walk->window;
    u64 frame = state->frame;
    if (!frame)
        return WALK_OVER;
    /* The callers' frames mostly lie just below. */
    if (frame % 8 || !look_at(window, frame, py->frame_bytes, REACH_BACK))
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    const u8 *copy = copy_in(window, frame);
    state->frame = MEMBER(u64, copy, py->frame_previous);
    u64 code = MEMBER(u64, copy, py->frame_code) & -8; /* 3.14 has tags in the low bits */
    u64 position = MEMBER(u64, copy, py->frame_position);
    u8 entry = MEMBER(u8, copy, py->frame_entry);
    if (py->minor >= 12 && entry >= PY_OWNED_BY_C) {
        if (state->run_open) {
            end_run(walk);
            push_anchor(walk, frame);
        }
        return WALK_ON;
    }

    int found = code == state->code ? PYTHON_CODE : identify_python_code(walk, py, code);
    if (found == PYTHON_SHIM)
        return WALK_ON;
    if (found == PYTHON_NEW_CODE)
        send_python_code(walk, py);
    /* The instruction's index plus 1, as the index is -1 before the first. */
    position = py->minor == 10 ? (u32)(position + 1) : (position + 2 - code - py->code_size) / 2;
    if (found == PYTHON_NOT_CODE || (py->minor > 10 && position > state->code_length + 1))
        return end_interpreted(walk, ENDING_RUNTIME_ERROR);
    if (push_interpreted(walk, position) != WALK_ON)
        return WALK_OVER;
    if (py->minor == 10 || (py->minor == 11 && entry))
        end_run(walk);
    return WALK_ON;
}

CALLBACK long next_python_frame(u32 index, struct python_walk *of)
{
    return is_over(python_step(of->walk, of->py));
}

INLINE void walk_python(struct walk *walk, const struct python *py)
{
    struct python_walk of = {walk, py};
    if (find_python_thread(walk, py))
        bpf_loop(2 * MAX_FRAMES, next_python_frame, &of, 0);
}
