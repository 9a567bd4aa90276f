"""Interpreted frames are in the stacks of probes too."""

import sys

from tests import profiling

SCRIPT = """\
import numpy
def small():
    return numpy.ones(1000)
def large():
    shape = 5000, 5000
    return numpy.empty(shape)
kept = small(), large()
"""


def test_a_large_numpy_array_is_charged_to_the_line_that_asked_for_it(tmp_path):
    script = tmp_path / "arrays.py"
    script.write_text(SCRIPT)
    flags = ["--heap", "exact", "--no-gc"]
    profile = profiling.run(tmp_path / "profile", [sys.executable, script], flags)
    stack, weight = profile.folded("--lines", profile="alloc_space").most_common(1)[0]
    assert weight == 8 * 5000 * 5000
    line = stack.index(f"large ({script}:6)")
    assert stack[line - 1] == f"<module> ({script}:7)"
    # numpy's own frames stay.
    assert any(frame.startswith(("_multiarray_umath", "PyArray_")) for frame in stack[line:])
