"""Wrappers are told by their code."""

import random
import re
import subprocess

import numpy as np
import pytest

from ebpfprof.analysis.heap.usage import Heap
from ebpfprof.recording.reader import Recording
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.symbolize import SymbolizeAddresses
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


def test_damaged_code_costs_no_names(build, tmp_path):
    """Every address of the code is taken for a caller's, with one byte in twenty changed."""
    program = build("heap_wrappers.c", "-g")
    with open(program, "rb") as file:
        text = ElfFile(file.fileno()).section_header(".text")
    data, chance = bytearray(program.read_bytes()), random.Random(1)
    for _ in range(text.size // 20):
        data[text.offset + chance.randrange(text.size)] = chance.randrange(256)
    (tmp_path / "damaged").write_bytes(data)
    addresses = np.arange(text.address, text.address + text.size, dtype=np.uint64)
    with open(tmp_path / "damaged", "rb") as file:
        named = SymbolizeAddresses("app", addresses).run([file.fileno()])
    assert {chain[-1].function for chain in named.symbols} >= SITES
