"""Where the parts of CPython's loop are, whatever unwind information the build has."""

import pytest

from ebpfprof.worker.jobs.code import FindSettings
from tests.unit.worker.naming import nm, opened, run

LOOP = "_PyEval_EvalFrameDefault"
BODIES = {"other": "ret", "cold": "ud2", LOOP: "{disp32} jz .Lcold; ret"}


@pytest.mark.parametrize(
    ("with_cfi", "parts"), [([], [LOOP]), (["other", LOOP], [LOOP]), (BODIES, [LOOP, "cold"])]
)
def test_a_cold_part_is_never_another_function(tmp_path, with_cfi, parts):
    lines = [f".globl {LOOP}"]
    for name, body in BODIES.items():
        code = f".cfi_startproc; {body}; .cfi_endproc" if name in with_cfi else body
        lines.append(f".type {name}, @function; {name}: .L{name}: {code}; .size {name}, . - {name}")
    (tmp_path / "loop.s").write_text("\n".join(lines) + "\n")
    run("gcc", "-shared", "-nostdlib", "loop.s", "-o", "loop.so", cwd=tmp_path)
    functions = nm(tmp_path / "loop.so")
    with opened(tmp_path / "loop.so") as files:
        found = FindSettings("cpython", "3.13").run(files)
    assert found == {
        f"{member}_{what}": value
        for member, name in zip(("loop", "cold"), parts, strict=False)
        for what, value in (("start", functions[name].start), ("size", len(functions[name])))
    }
