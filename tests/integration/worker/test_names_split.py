"""Split DWARF gives the lines and inlined calls that the same code has without the split."""

import os
import random
import shutil
from unittest import mock

import numpy as np
import pytest

from ebpfprof.worker.client.debug_files import open_split_files
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.symbolize import SplitUnit, SymbolizeAddresses
from ebpfprof.worker.symbolize.dwarf_image import dwarf_sections
from ebpfprof.worker.symbolize.skeletons import Skeletons
from tests import profiling
from tests.conftest import PROGRAMS
from tests.unit.worker.naming import names, nm, opened, run

FLAGS = [*profiling.CPU_ONLY, "--hz", "999"]


def compile_in(folder, compiler, source, *flags):
    """With a unit before it, so that no offset of its own is 0."""
    folder.mkdir()
    (folder / "first.c").write_text(
        "static inline int square(int n) { return n * n; }\n"
        "int first(int n) { int s = 0; while (n--) s += square(n) % 7; return s; }\n"
    )
    run(compiler, "-O2", "-g", *flags, "-c", "first.c", PROGRAMS / source, cwd=folder)
    objects = ["first.o", f"{source.partition('.')[0]}.o"]
    run(compiler, *flags, *objects, "-o", "program", cwd=folder)
    return folder / "program"


def pack(program, packer="llvm-dwp"):
    parts = list(program.parent.glob("*.dwo"))
    run(packer, "-o", f"{program}.dwp", *parts)
    for part in parts:
        part.unlink()


def all_code(program):
    return [address for function in nm(program).values() for address in function]


def with_split_files(addresses, program):
    wanted = names(addresses, program).wanted
    split = open_split_files(None, str(program), wanted, 8)
    job = SymbolizeAddresses("module", np.array(addresses, np.uint64), True, wanted, len(split))
    with opened(program) as files, opened(*(f"/proc/self/fd/{fd}" for fd in split)) as copies:
        for descriptor in split:
            os.close(descriptor)
        return job.run([*files, *copies])


def places(found, folder):
    return [
        [(s.function, (s.file or "").removeprefix(str(folder)), s.line) for s in chain]
        for chain in found.symbols
    ]


@pytest.mark.parametrize(
    ("compiler", "source", "flags", "packer"),
    [
        ("gcc", "names_sample.c", [], None),
        ("gcc", "names_sample.c", ["-gdwarf-4", "-no-pie"], None),
        ("gcc", "names_sample.c", ["-gdwarf-4"], "dwp"),
        ("gcc", "names_sample.c", ["-gz"], None),
        ("clang", "names_sample.c", [], None),
        ("clang", "names_sample.c", ["-ffunction-sections"], "llvm-dwp"),
        ("clang", "names_sample.c", ["-gdwarf-4", "-ffunction-sections"], "llvm-dwp"),
        ("g++", "names_containers.cc", [], None),
        pytest.param("clang++", "names_containers.cc", [], "llvm-dwp", marks=pytest.mark.long),
    ],
)
def test_every_address_has_its_lines_and_inlined_calls(tmp_path, compiler, source, flags, packer):
    whole = compile_in(tmp_path / "whole", compiler, source, *flags)
    split = compile_in(tmp_path / "split", compiler, source, *flags, "-gsplit-dwarf")
    if packer:
        pack(split, packer)
    addresses = all_code(whole)
    assert addresses == all_code(split)
    found = with_split_files(addresses, split)
    assert not found.wanted and not found.missing
    assert places(found, split.parent) == places(names(addresses, whole), whole.parent)
    assert max(map(len, found.symbols)) >= 3


def test_twice_the_units_take_twice_the_reading(tmp_path):
    functions = [f"__attribute__((used)) static int f{n}() {{ return {n}; }}" for n in range(40)]
    (tmp_path / "unit.c").write_text("\n".join(functions))
    run("gcc", "-gdwarf-4", "-gsplit-dwarf", "-ffunction-sections", "-c", "unit.c", cwd=tmp_path)

    def bytes_read(count):
        run("gcc", "-shared", "-o", f"{count}.so", *count * ["unit.o"], cwd=tmp_path)
        with opened(tmp_path / f"{count}.so") as (file,):
            elf = ElfFile(file)
            sections = dwarf_sections(elf)
            with mock.patch.object(elf, "read_at", wraps=elf.read_at) as read_at:
                assert len(Skeletons(sections)) == count * len(functions)
        return sum(call.args[1] for call in read_at.call_args_list)

    assert bytes_read(400) < 2.5 * bytes_read(200)


def test_a_file_from_another_build_is_not_used(tmp_path):
    program = compile_in(tmp_path / "old", "gcc", "names_sample.c", "-gsplit-dwarf")
    other = compile_in(tmp_path / "new", "gcc", "names_sample.c", "-gsplit-dwarf", "-O1")
    shutil.copy(other.with_name("names_sample.dwo"), program.parent)
    found = with_split_files(list(nm(program)["main"]), program)
    assert [unit.name for unit in found.missing] == ["names_sample.dwo"]
    assert {(s.function, s.line) for chain in found.symbols for s in chain} == {("main", None)}


@pytest.mark.parametrize("packed", [False, True])
def test_damage_costs_no_function_its_name(tmp_path, packed):
    program = compile_in(tmp_path / "built", "clang", "names_sample.c", "-gsplit-dwarf")
    if packed:
        pack(program)
    victim = program.with_name("program.dwp" if packed else "names_sample.dwo")
    sound, addresses, rng = victim.read_bytes(), list(nm(program)["main"]), random.Random(1)
    for _ in range(100):
        damaged = bytearray(sound)
        for _ in range(8):
            damaged[rng.randrange(64, len(damaged))] = rng.randrange(256)
        victim.write_bytes(damaged)
        program.touch()  # So that nothing is remembered of it.
        found = with_split_files(addresses, program)
        assert {chain[0].function for chain in found.symbols} == {"main"}


def test_a_profile_has_the_lines_or_says_what_is_missing(tmp_path):
    program = compile_in(tmp_path / "built", "gcc", "shapes.c", "-gsplit-dwarf", "-pthread")
    program.parent.chmod(0o700)
    command = [program, 0.2, "callback"]
    profile = profiling.run(tmp_path / "with", command, FLAGS)
    assert profile.under("compare", "inlined", "realigned", "spin", "spin_here")
    assert any("shapes.c:" in frame for stack in profile.folded("--lines") for frame in stack)
    assert not [notice for notice in profile.report["notices"] if "split DWARF" in notice]

    program.with_name("shapes.dwo").unlink()
    profile = profiling.run(tmp_path / "without", command, FLAGS)
    assert profile.under("compare", "realigned", "spin")
    (notice,) = [notice for notice in profile.report["notices"] if "split DWARF" in notice]
    assert f"{program.parent}/shapes.dwo" in notice


def test_a_unit_leads_to_no_other_kind_of_file(tmp_path):
    units = [SplitUnit(id=1, folder="/usr/bin", name="true")]
    assert open_split_files(None, str(tmp_path / "server"), units, 8) == []
