"""Interpreted frames are in the stacks of probes too."""

import subprocess
import sys

from tests import profiling

SCRIPT = """\
import numpy
def small():
    return numpy.ones(1000)
def large():
    shape = 5000, 5000
    return numpy.empty(shape)
print(flush=True), input()
kept = small(), large()
print(flush=True), input()
"""


def test_a_large_numpy_array_is_charged_to_the_line_that_asked_for_it(tmp_path):
    script = tmp_path / "arrays.py"
    script.write_text(SCRIPT)
    flags = ["--heap", "exact", "--no-gc", "--no-web"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started([sys.executable, script], **pipes) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile:
            print(file=target.stdin, flush=True)
            target.stdout.readline()
    stack, weight = profile.folded("--lines", profile="alloc_space").most_common(1)[0]
    assert weight == 8 * 5000 * 5000
    line = stack.index(f"large ({script}:6)")
    assert stack[line - 1] == f"<module> ({script}:8)"
    # numpy's own frames stay.
    assert any(frame.startswith(("_multiarray_umath", "PyArray_")) for frame in stack[line:])
