"""Runs of interpreted frames find their places, also while a call is half set up."""

import numpy as np
import pytest

from ebpfprof.capture.stacks.interpreted import interleave

# A walker's note; and for two interpreters, the start of its frames and a call of its loop.
MARKS = {
    "@": 0xC << 60 | 0x7FFF_0000_1000,
    "(": 0xD8 << 56 | 0x101,
    "|": 0xD0 << 56 | 0x101,
    "[": 0xD8 << 56 | 0x102,
    "/": 0xD0 << 56 | 0x102,
}


def word(token):
    """Capitals are interpreted frames, and a full stop ends a run."""
    if token[0].isupper():
        return 0x8 << 60 | token.endswith(".") << 61 | ord(token[0])
    return MARKS.get(token) or (0xFFFF << 48 if token == "k" else 0x100 << 40) | ord(token)


CASES = [
    ("k ( A B. @ C. @ x | e y | e z", True, "k x A B e y C e z"),
    ("( A. B. x | e z", True, "x A B e z"),
    ("( B. x | e y | e z", True, "x e y B e z"),
    ("( A. @ B. @ x | e y", False, "x A e y B"),
    ("( A. B. [ R S. x | e y / r | e z", True, "x A e y R S r B e z"),
    ("( A. [ R. S. x / r | e", False, "x R r A e S"),
    ("( A. B. [ R. x | e", False, "x A e B"),
    ("x | e z", True, "x e z"),
    ("k x y", True, "k x y"),
    ("", True, ""),
]


@pytest.mark.parametrize("cases", [CASES, *([case] for case in CASES)])
def test_stacks_are_put_in_the_order_of_their_calls(cases):
    sent, complete, wanted = zip(*cases, strict=True)
    words = np.array([word(token) for stack in sent for token in stack.split()], np.uint64)
    depths = np.array([len(stack.split()) for stack in sent], np.uint32)
    words, depths, interpreters = interleave(words, depths, np.array(complete))
    assert words.tolist() == [word(token) for stack in wanted for token in stack.split()]
    by_letter = {"A": 0x101, "B": 0x101, "C": 0x101, "R": 0x102, "S": 0x102}
    assert interpreters.tolist() == [by_letter.get(t, 0) for s in wanted for t in s.split()]
    assert depths.tolist() == [len(stack.split()) for stack in wanted]


def test_a_global_lock_goes_above_the_frames_of_the_c_library():
    kernel, lock, loop = word("k"), 0x102 << 40, word("e")
    futex, wait = (0x101 << 40 | address for address in (1, 2))
    marked = 0xE << 60 | lock
    sent = [[kernel, marked, futex, wait, loop], [marked, futex], [futex], [kernel, marked]]
    words = np.array([each for stack in sent for each in stack], np.uint64)
    words, *_ = interleave(words, np.array(list(map(len, sent)), np.uint32), np.ones(4, np.bool_))
    assert words.tolist() == [kernel, futex, wait, lock, loop, futex, lock, futex, kernel, lock]
