"""Tables are right at every instruction that a program runs."""

import os
import shutil
import subprocess

import pytest

from tests import needs
from tests.conftest import PROGRAMS
from tests.unit.worker.unwind_stepper import step_through

NO_CFI = "-fno-asynchronous-unwind-tables"


@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("musl-gcc", ["-s", "-static", NO_CFI]),
        ("musl-gcc", ["-s"]),
        ("gcc", ["-s", "-static", "-fuse-ld=lld", NO_CFI]),
    ],
    ids=["static musl", "musl", "static glibc by lld"],
)
def test_stacks_equal_the_calls_that_were_made(build, compiler, flags):
    visits = step_through(build("cfi_tour.c", *flags, compiler=compiler))
    assert len(visits) > 3000
    assert [v for v in visits if v.unwound not in (None, v.shadow)] == []
    # musl's loader ends with a jump on a stack that it has already left.
    assert len([v for v in visits if v.unwound is None]) <= 1


def test_ocaml_5(tmp_path):
    home = needs.file(needs.TOOLS / "ocaml5")
    sources = [
        shutil.copy(PROGRAMS / name, tmp_path) for name in ("cfi_tour_stubs.c", "cfi_tour.ml")
    ]
    path = f"{home}/bin:{os.environ['PATH']}"
    subprocess.run(
        [home / "bin/ocamlopt", "-g", *sources, "-o", "tour"],
        cwd=tmp_path,
        env={**os.environ, "PATH": path, "OCAMLLIB": f"{home}/lib/ocaml"},
        check=True,
    )
    visits = step_through(tmp_path / "tour", begin_at_stop=True)
    own = [visit for visit in visits if visit.path == str(tmp_path / "tour")]
    names = subprocess.check_output(
        [needs.tool("addr2line"), "-f", "-e", tmp_path / "tour"],
        input="\n".join(hex(visit.address) for visit in own),
        text=True,
    ).split("\n")[:-1:2]
    switches = {"caml_c_call", "caml_c_call_stack_args", "caml_runstack", "caml_perform"}
    switches |= {"caml_resume", "caml_call_realloc_stack", "caml_call_gc", "caml_start_program"}
    assert switches <= set(names)
    truncated = [name for name, visit in zip(names, own, strict=True) if visit.unwound is None]
    # Its caller keeps the CFA in r13, which is only known in the innermost frame.
    assert [name for name in truncated if name != "caml_free_stack"] == []
