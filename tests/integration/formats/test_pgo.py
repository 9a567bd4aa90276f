"""Go's compiler, guided by the pprof export."""

import re

import pytest

from tests import profiling, synthetic
from tests.conftest import PROGRAMS
from tests.integration.runtimes.go_programs import STRIPPED, build_go

SOURCE = (PROGRAMS / "go/guided/main.go").read_text().splitlines()
OPTIMIZATIONS = {
    "// interface call": r"PGO devirtualizing interface call s\.step to \(?\*?hot\)?\.step",
    "// generic call": r"inlining call to scramble\[go\.shape\.uint64\]",
    "// inlined caller": r"inlining call to stir",
}


def optimized(remarks):
    """The marked lines of which the compiler says what is expected."""
    lines = {mark: n for n, line in enumerate(SOURCE, 1) for mark in OPTIMIZATIONS if mark in line}
    return {
        mark
        for mark, remark in OPTIMIZATIONS.items()
        if re.search(rf"main\.go:{lines[mark]}:\d+: {remark}", remarks)
    }


@pytest.mark.parametrize(
    "flags",
    [
        ["-gcflags=-m -pgoprofile={}"],
        # This compiles Go's runtime again, too.
        pytest.param(["-gcflags=-m", "-pgo={}"], marks=pytest.mark.long),
    ],
)
@pytest.mark.timeout(600)
def test_the_compiler_optimizes_the_calls_that_the_profile_shows_to_be_hot(tmp_path, capfd, flags):
    program = build_go("current", "guided", *STRIPPED)
    profiling.run(tmp_path / "out", [program], [*profiling.CPU_ONLY, "--hz", "999"])
    assert synthetic.ebpfprof("export", tmp_path / "out", "-o", tmp_path / "cpu.pprof")[0] == 0

    capfd.readouterr()
    build_go.__wrapped__("current", "guided", "-gcflags=-m")
    remarks = capfd.readouterr().err
    assert "inlining call to forward" in remarks and not optimized(remarks)
    build_go("current", "guided", *(flag.format(tmp_path / "cpu.pprof") for flag in flags))
    assert optimized(capfd.readouterr().err) == set(OPTIMIZATIONS)
