/* Where CPython keeps things. ebpfprof/runtimes/cpython/ supplies the offsets. */
#pragma once

#include "unwind/interpreted.h"

#define PYTHON_WALKER 0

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

#define NO_ANCHOR (~0ull)

/* What the native walk needs, to find the calls of the interpreter's loop: see anchors.h. */
struct python_calls {
    struct range loop[2]; /* as in `struct python` */
    u64 generated_frames;
    struct range stack;       /* the part of the thread's own that may be in use */
    struct range unexplained; /* holds the calls of the loop that the walk found no anchor in */
    struct range missed;      /* the same of the walk that is being repeated */
    u64 anchor;               /* an address in the native frame of the next call */
    u16 anchor_link;          /* if not 0, each anchor holds the next at this offset */
    u16 next_anchor;          /* or else this is its index among the frames */
    u16 last_anchor;
    u8 jit_entry_bytes;
    bool found_code, too_deep;
};
#define PY_CALLS(walk) WALKER_STATE(struct python_calls, walk, PYTHON_WALKER)
#define PY_BINARY(walk) ((walk)->states[PYTHON_WALKER].binary)

#define PY_MAX_NESTED 16

/* A thread state's next frame, and the anchor of that frame's run. */
struct python_cursor {
    u64 frame, anchor;
};

/* The thread states that run on a thread: see states.h. */
struct python_thread {
    u64 found;  /* the last state that the search found */
    u64 passed; /* frames that were read to find anchors */
    u64 count, current;
    struct python_cursor next, cursors[PY_MAX_NESTED];
};
#define PY_THREAD(walk) OVERLAY(struct python_thread, (walk)->scratch)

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
