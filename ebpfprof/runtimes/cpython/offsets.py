"""The members of `struct python` in bpf/runtimes/cpython.h, by minor version.

tests/programs/python_offsets.c prints them from a version's headers.
"""

_MINORS = (10, 11, 12, 13, 14)
# A column for each of those. None where the walker does not use the member in that version.
_TABLE: dict[str, tuple[int | None, ...]] = {
    "first_interpreter": (32, 40, 40, 632, 808),
    "next_interpreter": (0, 0, 0, 7264, 7272),
    "interpreter_bytes": (None, None, 1248, None, None),
    "first_thread": (8, 16, 72, 7344, 7344),
    "next_thread": (8, 8, 8, 8, 8),
    "thread_interpreter": (16, 16, 16, 16, 16),
    "thread_id": (None, None, None, 152, 152),
    "thread_frame": (24, None, None, 72, 72),
    "thread_cframe": (48, 56, 56, None, None),
    "cframe_frame": (None, 8, 0, None, None),
    "cframe_previous": (8, 16, 8, None, None),
    "frame_previous": (24, 48, 8, 8, 8),
    "frame_code": (32, 32, 0, 0, 0),
    "frame_position": (96, 56, 56, 56, 56),
    "frame_entry": (None, 68, 70, 70, 74),
    "code_first_line": (40, 72, 68, 68, 68),
    "code_version": (None, None, 92, 92, 92),
    "code_file": (104, 112, 112, 112, 112),
    "code_name": (112, 128, 128, 128, 128),
    "code_lines": (120, 136, 136, 136, 136),
    "code_size": (176, 184, 192, 200, 208),
    "ascii_text": (48, 48, 40, 40, 40),
    "wide_text": (72, 72, 56, 56, 56),
}
OFFSETS = {
    minor: {name: at for name, row in _TABLE.items() if (at := row[column]) is not None}
    for column, minor in enumerate(_MINORS)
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

# In the interpreter's state: a free list's count and its array, or since 3.14 the head of a linked
# list. Patch releases may move them, so the code is searched for a pair that lies near these.
FREE_LISTS = {
    "dict": {
        10: (11328, 10688),
        11: (5160, 4520),
        12: (272016, 270736),
        13: (12496, 11856),
        14: (11528, 11520),
    },
    "list": {
        10: (10680, 10040),
        11: (4512, 3872),
        12: (270712, 270072),
        13: (11848, 11208),
        14: (11480, 11472),
    },
}
