"""Where a CPython build keeps things. The offsets come from each version's headers."""

import struct
from typing import NamedTuple

from ebpfprof.common.arrays import I64
from ebpfprof.runtimes.cpython.offsets import CONFIRMED, DESCRIBED, OFFSETS
from ebpfprof.worker.jobs.detect_runtimes import Evidence
from ebpfprof.worker.snapshot.heap import Unreadable
from ebpfprof.worker.snapshot.target import Module

# These are the same in all versions.
TYPE, LENGTH, BODY = 8, 16, 16
GC_HEADER = 16
MANAGED_DICT = -24
LIST_ITEMS = 24
DICT_KEYS, DICT_VALUES = 32, 40
SET_MASK, SET_TABLE, SET_SMALL_TABLE, SMALL_TABLE_WORDS = 32, 40, 64, 16
MODULE_DICT, MODULE_NAME = 16, 48
FUNCTION_GLOBALS, FUNCTION_CODE = 16, 48
FUNCTION_DEFAULTS, FUNCTION_KEYWORD_DEFAULTS, FUNCTION_CLOSURE = 56, 64, 72
STRING_STATE = 32
TYPE_SIZE, TYPE_DICT = 32, 264

_MINORS = (10, 11, 12, 13, 14)
# A column for each of those. None where the version lacks the member, or describes it itself.
_TABLE: dict[str, tuple[int | None, ...]] = {
    "gc": (616, 648, 112, None, None),
    "modules": (856, 888, 944, None, None),
    "thread_stack_top": (None, 304, 240, 240, 240),
    "shared_keys": (872, 872, 880, 880, 880),
    "managed_values": (None, -32, -24, None, None),
    "tuple_items": (24, 24, 24, 24, 32),
    "code_arguments": (16, 56, 52, 52, 52),
    "code_variables": (72, 96, 96, 96, 96),
    "frame_globals": (48, 8, 24, 24, 24),
    "frame_locals": (352, 72, 72, 72, 80),
    "generator_frame": (16, 80, 72, 72, 72),
    "generator_state": (None, 75, 67, 67, 67),
}
# The words of `_Py_DebugOffsets`.
_DESCRIBED = {13: {"gc": 10, "modules": 11}, 14: {"gc": 11, "modules": 12}}
_FINAL_RELEASE = 0xF0


class Layout(NamedTuple):
    minor: int
    at: dict[str, int]
    """The offsets of this module's table, and those of the stack walker's."""
    runtime: int
    """The address of `_PyRuntime`."""
    code_type: int
    string_type: int


def inline_values(heads: I64) -> I64:
    """From the word before an instance's own values: their number, if they are still valid."""
    counts: I64 = (heads & 0xFF) * (heads >> 24 & 1)
    return counts


def layout_of(module: Module) -> Layout:
    """Raises unless all that the binary says of itself agrees with our offsets."""
    evidence = module.binary.runtimes["cpython"]
    found, minor = evidence.found, _minor(evidence)

    def word(symbol: str, offset: int) -> int:
        if symbol not in found or len(found[symbol].head) < offset + 8:
            raise Unreadable(f"it does not define {symbol}")
        return int(struct.unpack_from("<q", found[symbol].head, offset)[0])

    column = _MINORS.index(minor)
    at = OFFSETS[minor] | {
        n: each for n, row in _TABLE.items() if (each := row[column]) is not None
    }
    known = [(word("PyCode_Type", TYPE_SIZE), at["code_size"])]
    known.append((word("PyUnicode_Type", TYPE_SIZE), at["wide_text"] + 8))
    if minor in _DESCRIBED:
        at |= {n: word("_PyRuntime", 8 * i) for n, i in (DESCRIBED | _DESCRIBED[minor]).items()}
        known += [(word("_PyRuntime", 8 * i), at[n]) for n, i in CONFIRMED[minor].items()]
    if any(said != expected for said, expected in known):
        raise Unreadable("its structures differ from those of the usual builds")
    symbols = "_PyRuntime", "PyCode_Type", "PyUnicode_Type"
    return Layout(minor, at, *(found[name].address + module.bias for name in symbols))


def _minor(evidence: Evidence) -> int:
    found = evidence.found
    # Before 3.11 there is no number. The function is new in 3.10.
    release, minor, major = _FINAL_RELEASE, 10 if "PyAIter_Check" in found else 0, 3
    if (number := found.get("Py_Version")) and len(number.head) >= 4:
        release, _, minor, major = number.head[:4]
    if major != 3 or minor not in _MINORS:
        raise Unreadable(f"ebpfprof knows 3.{_MINORS[0]} to 3.{_MINORS[-1]}")
    for refused, what in (
        (release < _FINAL_RELEASE, "a pre-release"),
        ("_Py_DecRefShared" in found, "a free-threaded build"),
        ("_Py_NegativeRefcount" in found, "a debug build"),
    ):
        if refused:
            raise Unreadable(f"it is {what}")
    return minor
