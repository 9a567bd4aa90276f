"""The members of `struct python` in bpf/runtimes/cpython.h, by minor version.

tests/programs/python_offsets.c prints them from a version's headers.
"""

_ALL = {"next_thread": 8, "thread_interpreter": 16}
_SINCE_3_11 = _ALL | {"code_file": 112, "code_name": 128, "code_lines": 136, "frame_position": 56}
_SINCE_3_12 = _SINCE_3_11 | {
    "code_first_line": 68,
    "code_version": 92,
    "frame_code": 0,
    "frame_previous": 8,
    "ascii_text": 40,
    "wide_text": 56,
}
_SINCE_3_13 = _SINCE_3_12 | {"first_thread": 7344, "thread_frame": 72, "thread_id": 152}

OFFSETS = {
    10: {
        **_ALL,
        "first_interpreter": 32,
        "next_interpreter": 0,
        "first_thread": 8,
        "thread_frame": 24,
        "thread_cframe": 48,
        "cframe_previous": 8,
        "frame_previous": 24,
        "frame_code": 32,
        "frame_position": 96,
        "code_first_line": 40,
        "code_file": 104,
        "code_name": 112,
        "code_lines": 120,
        "code_size": 176,
        "ascii_text": 48,
        "wide_text": 72,
    },
    11: {
        **_SINCE_3_11,
        "first_interpreter": 40,
        "next_interpreter": 0,
        "first_thread": 16,
        "thread_cframe": 56,
        "cframe_frame": 8,
        "cframe_previous": 16,
        "frame_code": 32,
        "frame_previous": 48,
        "frame_entry": 68,
        "code_first_line": 72,
        "code_size": 184,
        "ascii_text": 48,
        "wide_text": 72,
    },
    12: {
        **_SINCE_3_12,
        "first_interpreter": 40,
        "next_interpreter": 0,
        "first_thread": 72,
        "interpreter_bytes": 1248,
        "thread_cframe": 56,
        "cframe_frame": 0,
        "cframe_previous": 8,
        "frame_entry": 70,
        "code_size": 192,
    },
    13: {
        **_SINCE_3_13,
        "first_interpreter": 632,
        "next_interpreter": 7264,
        "frame_entry": 70,
        "code_size": 200,
    },
    14: {
        **_SINCE_3_13,
        "first_interpreter": 808,
        "next_interpreter": 7272,
        "frame_entry": 74,
        "code_size": 208,
    },
}

# Since 3.13 `_PyRuntime` starts with `_Py_DebugOffsets`. These are the words of it that describe
# the interpreter's state, whose members move with the build's options and in patch releases.
DESCRIBED = {"first_interpreter": 5, "next_interpreter": 8, "first_thread": 9}
INTERPRETER_SIZE = 6

# These words of it must agree with OFFSETS, or the build is refused.
CONFIRMED = {
    minor: {
        "next_thread": thread + 2,
        "thread_interpreter": thread + 3,
        "thread_frame": thread + 4,
        "thread_id": thread + 5,
        "frame_previous": frame + 1,
        "frame_code": frame + 2,
        "frame_position": frame + 3,
        "frame_entry": frame + 5,
        "code_file": code + 1,
        "code_name": code + 3,
        "code_lines": code + 4,
        "code_first_line": code + 5,
    }
    for minor, thread, frame, code in ((13, 19, 28, 34), (14, 22, 31, 39))
}

# The registers that the JIT's entry code pushes, with its padding and its call's return address.
JIT_ENTRY_BYTES = {13: 64, 14: 48}
