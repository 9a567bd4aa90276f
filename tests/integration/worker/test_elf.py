import os
import re
import subprocess
import zlib

import pytest
from elftools.elf.elffile import ELFFile

from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from tests import needs
from tests.unit.worker.handmade_elf import in_memory
from tests.unit.worker.naming import objcopy


@pytest.fixture
def program(build):
    return build("cfi_tour.c", "-g")


def test_layout_equals_pyelftools(program):
    with program.open("rb") as file, in_memory(program.read_bytes()) as elf:
        truth = ELFFile(file)
        assert elf.entry == truth["e_entry"]
        assert elf.segments == [
            (s["p_offset"], s["p_vaddr"], s["p_filesz"], bool(s["p_flags"] & 1))
            for s in truth.iter_segments("PT_LOAD")
        ]
        assert [s.name for s in elf.sections] == [s.name for s in truth.iter_sections()]
        text = truth.get_section_by_name(".text")
        assert elf.section(".text") == (text["sh_addr"], text.data())
        assert elf.read(text["sh_addr"], text["sh_size"]) == text.data()
        assert elf.section(".bss") is None
        assert elf.read(1 << 40, 8) == b""


def test_the_descriptor_stays_open_and_in_place(program):
    with program.open("rb", buffering=0) as file:
        file.seek(5)
        unwind_table(ElfFile(file.fileno()))
        assert file.tell() == 5


def test_a_debug_file_is_tied_to_its_binary(program, tmp_path):
    debug, stripped = tmp_path / "tour.debug", tmp_path / "tour"
    objcopy("--only-keep-debug", program, debug)
    objcopy("--strip-all", f"--add-gnu-debuglink={debug}", program, stripped)
    notes = subprocess.check_output([needs.tool("readelf"), "-n", program], text=True)
    with in_memory(stripped.read_bytes()) as elf, in_memory(debug.read_bytes()) as debug_elf:
        assert elf.build_id == debug_elf.build_id == re.search(r"Build ID: (\w+)", notes)[1]
        assert elf.debug_link == ("tour.debug", zlib.crc32(debug.read_bytes()))
        assert debug_elf.section(".text") is None
        assert len(function_ranges(debug_elf)[0]) == 0


@pytest.mark.parametrize("method", ["zlib", "zlib-gnu", "zstd"])
def test_compressed_sections(program, tmp_path, method):
    objcopy(f"--compress-debug-sections={method}", program, tmp_path / "small")
    with (
        in_memory(program.read_bytes()) as plain,
        in_memory((tmp_path / "small").read_bytes()) as small,
    ):
        assert small.section_header(".debug_info").size < plain.section_header(".debug_info").size
        assert small.section(".debug_info") == plain.section(".debug_info")


def test_without_section_headers(program):
    image = bytearray(program.read_bytes())
    with in_memory(image) as elf:
        build_id, ranges = elf.build_id, function_ranges(elf)
    image[0x28:0x30] = bytes(8)
    with in_memory(image) as elf:
        assert elf.sections == []
        assert elf.build_id == build_id
        assert [list(bounds) for bounds in function_ranges(elf)] == [list(b) for b in ranges]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda image: b"", "it is not an ELF file"),
        (lambda image: b"#!/bin/sh\n", "it is not an ELF file"),
        (lambda image: image[:30], "the file is truncated"),
        (lambda image: image[:5000], "the file is truncated"),
        (lambda image: image[:4] + b"\x01" + image[5:], "it is a 32-bit binary"),
        (lambda image: image[:18] + b"\xb7" + image[19:], "it was built for another processor"),
    ],
)
def test_causes(program, damage, cause):
    with pytest.raises(BadBinary, match=cause), in_memory(damage(program.read_bytes())):
        pass


def test_a_file_that_shrinks_while_open(program):
    with in_memory(program.read_bytes()) as elf:
        os.ftruncate(elf.fd, 100)
        with pytest.raises(BadBinary, match="the file is truncated"):
            unwind_table(elf)
