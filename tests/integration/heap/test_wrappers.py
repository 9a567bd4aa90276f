"""Wrappers are told by their code."""

import re
import subprocess

import pytest

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.recording.reader import Recording
from tests import needs, profiling

SOURCE = (needs.REPOSITORY / "tests/programs/heap_wrappers.c").read_text()
SITES = {*re.findall(r"(site_\w+)\(", SOURCE), "session_malloc", "my_alloc"}


@pytest.mark.parametrize(
    "how",
    [
        "gcc -O2",
        "gcc -O0",
        *(
            pytest.param(how, marks=pytest.mark.long)
            for how in (
                "gcc -Os -fno-plt",
                "gcc -O3 -fstack-protector-all",
                "clang -O0",
            )
        ),
    ],
)
def test_the_site_is_the_function_that_wanted_the_block(build, tmp_path, how):
    compiler, *flags = how.split()
    flags += ["-g", "-fno-optimize-sibling-calls", "-fno-builtin-malloc"]
    program = build("heap_wrappers.c", *flags, compiler=compiler)
    profiling.run(tmp_path / "r", [program], ["--heap", "exact", "--no-gc"])
    with Recording.open(tmp_path / "r") as recording:
        sites = Heap(recording).sites.values()
        found = {site.caller.function for site in sites if site.library == program.name}
    assert found == SITES


def test_rusts_allocation_traits_are_no_sites(tmp_path):
    source = needs.REPOSITORY / "tests/programs/own_allocator.rs"
    subprocess.run([needs.tool("rustc"), "-O", "-g", source, "-o", tmp_path / "app"], check=True)
    profiling.run(tmp_path / "r", [tmp_path / "app"], ["--heap", "exact", "--no-gc"])
    with Recording.open(tmp_path / "r") as recording:
        found = {site.caller.function for site in Heap(recording).sites.values()}
    own = {function for function in found if "own_allocator" in function}
    assert own == {"own_allocator::remember"}
