"""CPython's offsets and line tables against its own, and builds that differ from them."""

import json
import subprocess

import pytest

from ebpfprof.runtimes.cpython.offsets import DESCRIBED, OFFSETS
from ebpfprof.runtimes.cpython.worker import lines_310, lines_311
from tests import profiling
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import PYTHONS, python, stripped_python

BUSY = """
import time
def busy():
    end = 2 * time.process_time() + 0.4
    while time.process_time() < end: sum(range(1000))
busy()
"""

LINE_TABLES = """
import argparse, json
def all_in(code):
    yield code.co_linetable.hex(), code.co_firstlineno, list(code.co_lines())
    for constant in code.co_consts:
        if hasattr(constant, "co_lines"):
            yield from all_in(constant)
print(json.dumps(list(all_in(compile(open(argparse.__file__).read(), "", "exec")))))
"""


@pytest.mark.parametrize("minor", PYTHONS)
def test_offsets_are_those_of_the_headers(minor, build):
    headers = python(minor).parent.parent / f"include/python3.{minor}"
    folders = [f"-I{headers / below}" for below in ("", "internal", "internal/mimalloc")]
    program = build("python_offsets.c", *folders, "-w", name=f"offsets{minor}")
    lines = subprocess.check_output([program], text=True).splitlines()
    printed = json.loads("{" + "".join(lines).rstrip(",") + "}")
    moving = DESCRIBED if minor >= 13 else {}
    assert printed | moving == OFFSETS[minor] | moving


@pytest.mark.parametrize("minor", PYTHONS)
def test_line_tables_read_as_the_interpreter_reads_them(minor):
    read = lines_310 if minor == 10 else lines_311
    codes = json.loads(subprocess.check_output([python(minor), "-c", LINE_TABLES]))
    assert len(codes) > 100
    for text, first_line, ranges in codes:
        table = bytes.fromhex(text)
        whole, half = read(table, first_line), read(table[: len(table) // 2], first_line)
        for start, end, line in ranges:
            for index in range(start // 2, end // 2):
                assert whole(index) == line
                assert half(index) in (line, None)


@pytest.mark.parametrize(
    ("minor", "symbol", "offset", "data", "why"),
    [
        (11, "Py_Version", 2, b"\x63", "CPython 3.99."),
        (11, "Py_Version", 2, b"\x0c", "not laid out"),
        # Nothing in the file gives this away: its list of interpreters is not where it says.
        (13, "_PyRuntime", 8 * DESCRIBED["first_interpreter"], bytes(8), "not laid out"),
    ],
    ids=["unknown version", "another version's offsets", "found out in the process"],
)
def test_another_build_gets_native_frames_and_one_line(tmp_path, minor, symbol, offset, data, why):
    copy = stripped_python(minor, tmp_path)
    scenes.patched(copy, copy, symbol, offset, data)
    profile = profiling.run(tmp_path / "profile", [copy, "-Sc", BUSY], scenes.FLAGS)
    scenes.check_refused(profile, "cpython", why, {"busy", "<module>"})
    assert profile.share("_PyEval_EvalFrameDefault") > 0.5
