/* Where CPython keeps things. ebpfprof/runtimes/cpython/ supplies the offsets. */
#pragma once

#include "unwind/interpreted.h"

struct python {
    u64 runtime;   /* the ELF address of _PyRuntime */
    u64 code_type; /* and of PyCode_Type */
    /* The two parts of _PyEval_EvalFrameDefault, as frames. */
    u64 loop_start, loop_size, cold_start, cold_size;
    u64 generated_frames; /* the first of the frames that stand for generated code */
    u32 runtime_bytes, interpreter_bytes; /* of each structure, a stretch that holds its GIL */
    u16 minor;
    u16 first_interpreter, next_interpreter, first_thread;
    u16 next_thread, thread_interpreter, thread_id, thread_frame, thread_cframe;
    u16 cframe_frame, cframe_previous;
    u8 frame_previous, frame_code, frame_position, frame_entry, frame_bytes;
    u8 code_name, code_file, code_lines, code_first_line, code_version, code_size;
    u8 jit_entry_bytes; /* the stack that a JIT's entry code takes, with its return address */
    u16 ascii_text, wide_text;
};
EXPORT(struct, python);

/* From this `owner` on, a frame only stands for an entry from C, and lies on the native stack. */
#define PY_OWNED_BY_C 3

struct python_walk {
    struct walk *walk;
    const struct python *py;
};

INLINE u64 first_python_interpreter(const struct walk *walk, const struct python *py)
{
    return word_at(walk->interpreted.bias + py->runtime + py->first_interpreter);
}

/* The copy of a frame, or NULL. The callers' frames mostly lie just below. */
INLINE const u8 *read_python_frame(struct walk *walk, const struct python *py, u64 frame)
{
    if (frame % 8 || !look_at(&walk->window, frame, py->frame_bytes, REACH_BACK))
        return NULL;
    return copy_in(&walk->window, frame);
}

INLINE bool is_entry_from_c(const struct python *py, const u8 *frame)
{
    return py->minor >= 12 && MEMBER(u8, frame, py->frame_entry) >= PY_OWNED_BY_C;
}
