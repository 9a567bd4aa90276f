"""OCaml switches stacks on every call of its collector. perf loses those samples' callers."""

import os
import shutil
import subprocess

import pytest

from tests import needs, profiling
from tests.conftest import PROGRAMS

DWARF = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "4999"]
SECONDS = 2.2


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    def compile_with(main, compiler, environment):
        folder = shutil.copytree(PROGRAMS / "ocaml", tmp_path_factory.mktemp(main) / "source")
        command = [compiler, "-O3", "stubs.c", "work.ml", f"{main}.ml", "-o", main]
        subprocess.run(command, cwd=folder, env=os.environ | environment, check=True)
        return folder / main

    prefix = needs.TOOLS / "ocaml5"
    five = {"PATH": f"{prefix}/bin:{os.environ['PATH']}", "OCAMLLIB": f"{prefix}/lib/ocaml"}
    return {
        "4.13": lambda: compile_with("four", needs.tool("ocamlopt"), {}),
        "5.3": lambda: compile_with("five", needs.file(prefix / "bin/ocamlopt"), five),
    }


@pytest.mark.parametrize(
    ("version", "mode", "callers"),
    [
        ("5.3", "plain", ["main", "Work.alternate"]),
        ("5.3", "effects", ["main", "Work.alternate", "Five.handled", "Five.handled"]),
        ("5.3", "callback", ["main", "Work.alternate", "call_back_from_c"]),
        ("5.3", "domains", ["Work.alternate"]),
        ("4.13", "plain", ["main", "Work.alternate"]),
        ("4.13", "callback", ["main", "Work.alternate", "call_back_from_c"]),
    ],
)
def test_each_function_gets_its_share_of_the_programs_clock(
    programs, tmp_path, version, mode, callers
):
    seconds = SECONDS / 2 if mode == "domains" else SECONDS
    profile = profiling.run(tmp_path / "run", [programs[version](), mode, seconds], DWARF)
    *clocks, whole = map(float, profile.stdout.split())
    truths = sum(clocks[::2]) / whole, sum(clocks[1::2]) / whole
    shares = profile.share(*callers, "Work.allocate"), profile.share(*callers, "Work.count")
    print(f"OCaml {version} {mode}: truth {truths}, ours {shares}")

    assert profile.report["cpu"]["samples"] >= 10_000
    assert profile.complete >= 0.995
    assert shares == pytest.approx(truths, abs=0.02)
    collector = "caml_call_gc"
    assert profile.share("Work.allocate", collector) > 0.05
    assert (
        profile.share(
            collector,
            "caml_empty_minor_heap_promote" if version == "5.3" else "caml_empty_minor_heap",
        )
        > 0.02
    )
    # OCaml 5 polls in loops, so there the counting function too can run a slice that was asked for.
    if version == "4.13":
        assert profile.share("Work.count", collector) < 0.005
