"""A damaged file costs as few names as possible, and never another file's."""

import random

import pytest

from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.worker.client import Worker
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.job import Failure
from tests.unit.worker.naming import names, nm, opened, run, split


@pytest.fixture(scope="module")
def worker():
    with Worker(memory_bytes=512 << 20) as worker:
        yield worker


def sections(path):
    with opened(path) as (file,):
        return {section.name: section for section in ElfFile(file).sections}


@pytest.mark.parametrize("compression", ["none", "zlib"])
@pytest.mark.parametrize("part", ["info", "abbrev", "line", "aranges", "str", "rnglists"])
def test_damaged_dwarf_leaves_the_symbol_table(build, tmp_path, worker, part, compression):
    program = build("names_sample.c", "-g")
    stripped, debug = split(program, tmp_path, f"--compress-debug-sections={compression}")
    section, image = sections(debug)[f".debug_{part}"], bytearray(debug.read_bytes())
    image[section.offset : section.offset + section.size] = random.Random(1).randbytes(section.size)
    debug.write_bytes(image)
    found = names(nm(program)["hidden_loop"], stripped, debug, worker=worker)
    assert {chain[0].function for chain in found.symbols} == {"hidden_loop"}


def test_a_damaged_unit_costs_only_its_own_lines(build, tmp_path, worker):
    (tmp_path / "other.c").write_text("int other(int n) { return n * 7; }\n")
    program = build("names_sample.c", "-g", str(tmp_path / "other.c"))
    image = bytearray(program.read_bytes())
    image[sections(program)[".debug_info"].offset + 4] = 99  # The first unit's version.
    (tmp_path / "damaged").write_bytes(image)
    starts = [nm(program)[name][0] for name in ("main", "other")]
    found = names(starts, tmp_path / "damaged", worker=worker)
    assert [(s.function, s.line) for (s,) in found.symbols] == [("main", None), ("other", 1)]


def test_random_damage_gives_names_or_a_plain_reason(build, tmp_path, worker):
    program = build("names_sample.c", "-g")
    original = program.read_bytes()
    addresses = range(0x1000, nm(program)["__sample_work"].stop, 5)
    used = [offset for offset, byte in enumerate(original) if byte or offset > len(original) - 3000]
    chance = random.Random(1)
    for attempt in range(300):
        image = bytearray(original)
        for offset in chance.sample(used, 12):
            image[offset] = chance.choice([0, 0x7F, 0xFF, chance.randrange(256)])
        path = tmp_path / str(attempt)
        path.write_bytes(image[: chance.randrange(len(image))] if attempt % 10 == 0 else image)
        found = names(addresses, path, worker=worker)
        if isinstance(found, Failure):
            assert "Error" not in found.reason
        else:
            assert len(found.symbols) == len(addresses)
            assert all(symbol.function for chain in found.symbols for symbol in chain)
    assert names(addresses, program, worker=worker).source == NameSource.DEBUG_INFO


def test_debug_info_that_exhausts_the_worker_costs_only_lines_and_one_restart(build, tmp_path):
    program = build("names_sample.c", "-g", compiler="clang")
    with opened(program) as (file,):
        units = ElfFile(file).section(".debug_info").data
    (tmp_path / "units").write_bytes(units * ((48 << 20) // len(units)))
    huge = tmp_path / "huge"
    run("objcopy", "--update-section", f".debug_info={tmp_path / 'units'}", program, huge)
    with Worker(memory_bytes=128 << 20) as worker:
        for name in ("main", "hidden_loop", "exported_before"):
            found = names([nm(program)[name][0]], huge, worker=worker)
            assert (found.source, found.symbols) == (NameSource.SYMTAB, [[Symbol(name)]])
        assert worker.restarts == 1


def test_a_name_that_is_huge_and_not_utf8(build, tmp_path, worker):
    program = build("names_sample.c")
    run("objcopy", "--redefine-sym", "main=\udcff;" + "x" * 50_000, program, tmp_path / "odd")
    ((symbol,),) = names([nm(program)["main"][0]], tmp_path / "odd", worker=worker).symbols
    assert symbol.function == "\ufffd;" + "x" * 1021 + "…"
