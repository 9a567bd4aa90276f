"""Input beyond the limits in docs/names.md is refused without being read; forgeries once found."""

import os
import struct

import pytest

from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.runtimes.go.worker.module import GO_1_20, GoModule
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.jobs.sites import FindSites
from ebpfprof.worker.symbolize.perf_map import PerfMap
from ebpfprof.worker.unwind import entries, unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from tests.fuzz.limits import bounded
from tests.unit.worker.handmade_elf import (
    SHF_COMPRESSED,
    TEXT,
    eh_frame,
    elf_image,
    in_memory,
    note,
)

MB = 1 << 20
NOP, ENDBR = b"\x90", b"\xf3\x0f\x1e\xfa"


@pytest.fixture
def sparse():
    """Makes a file of 2 GB that takes no room. Reading much of it would break the memory limit."""
    with open(os.memfd_create("sparse"), "wb", buffering=0) as file, bounded(5, 64 * MB):

        def make(start):
            file.write(start)
            file.truncate(2048 * MB)
            return file.fileno()

        yield make


def with_size(name, size):
    image = bytearray(elf_image(NOP, {name: b""}))
    struct.pack_into("<Q", image, len(image) - 2 * 64 + 32, size)
    return image


def marker(address=TEXT, semaphore=0):
    return note(b"stapsdt", 3, struct.pack("<3Q", address, 0, semaphore) + b"app\0mark\0\0")


def markers_in(image):
    with in_memory(image) as elf:
        return FindSites(markers=["app:*"]).run([elf.fd]).markers


@pytest.mark.parametrize(
    ("name", "limit", "read"),
    [
        (".eh_frame", 256 * MB, unwind_table),
        (".gopclntab", 256 * MB, GoFunctions.of),
        (".debug_info", 1024 * MB, lambda elf: elf.section(".debug_info")),
    ],
)
def test_a_section_that_is_too_large(sparse, name, limit, read):
    with pytest.raises(BadBinary, match="too large"):
        read(ElfFile(sparse(with_size(name, limit + 1))))
    packed = SHF_COMPRESSED, struct.pack("<IIQQ", 1, 0, limit + 1, 1)
    with (
        in_memory(elf_image(NOP, {name: packed})) as elf,
        pytest.raises(BadBinary, match="too large"),
    ):
        read(elf)


def test_a_debug_frame_that_is_too_large(sparse):
    assert (
        entries.debug_frame(ElfFile(sparse(with_size(".debug_frame", 256 * MB + 1))), None) is None
    )


def test_a_function_with_too_much_cfi(sparse):
    fdes = [(TEXT, 16, b"\x0e\x10" * (2 * MB + 1)), (TEXT + 16, 16, b"\x0e\x18")]
    elf = ElfFile(sparse(elf_image(b"\xcc" * 32, {".eh_frame": eh_frame(fdes)})))
    table = unwind_table(elf)
    assert len(function_ranges(elf)[0]) == 2
    assert table.rules["cfa_offset"][table.rule_indexes].tolist() == [0, 24, 0]


def test_too_many_go_functions():
    header = struct.pack("<I4xQ56x", GO_1_20, 2**21 + 1)
    with pytest.raises(BadBinary, match="more than 2097152 Go functions"):
        GoFunctions(None, GoModule(header, 0, []))


def test_notes_that_are_too_large():
    def padded(size):
        return elf_image(NOP, {".note.stapsdt": marker().ljust(size, b"\0")})

    assert (len(markers_in(padded(MB))), len(markers_in(padded(MB + 1)))) == (1, 0)


def test_too_many_markers():
    assert len(markers_in(elf_image(NOP, {".note.stapsdt": marker() * 1024}))) == 1024
    with pytest.raises(BadBinary, match="more than 1024 markers"):
        markers_in(elf_image(NOP, {".note.stapsdt": marker() * 1025}))


def test_a_perf_map_with_too_many_entries(tmp_path):
    (tmp_path / "map").write_bytes(b"1 1 f\n" * (2**21 + 1))
    parsed = PerfMap()
    with open(tmp_path / "map", "rb") as file, pytest.raises(BadBinary, match="2097152 entries"):
        parsed.catch_up(file.fileno())
    assert parsed.size == 0


def with_segment(image, offset, address, size, flags):
    image = bytearray(image)
    struct.pack_into("<H", image, 0x38, 2)
    struct.pack_into("<IIQQQQQQ", image, 64 + 56, 1, flags, offset, address, 0, size, size, 1)
    return image


@pytest.mark.parametrize(("offset", "found"), [(TEXT, 1), (1 << 40, 0), (2**64 - 1, 0)])
def test_a_semaphore_must_be_in_the_file(offset, found):
    image = elf_image(NOP * 16, {".note.stapsdt": marker(semaphore=0x9008)})
    assert len(markers_in(with_segment(image, offset, 0x9000, 16, flags=6))) == found


def test_a_marker_must_be_on_a_nop():
    image = elf_image(ENDBR + NOP, {".note.stapsdt": marker(TEXT) + marker(TEXT + 4)})
    assert [each.site.address for each in markers_in(image)] == [TEXT + 4]


def test_a_segment_may_not_wrap_around():
    image = elf_image(NOP * 16, {".note.stapsdt": marker(2**64 - 1)})
    with pytest.raises(BadBinary, match="program headers"):
        markers_in(with_segment(image, TEXT, 2**64 - 8, 16, flags=5))


def test_forged_counts_of_headers_are_not_followed(sparse):
    image = bytearray(elf_image(NOP, {".text": b""}))
    (table,) = struct.unpack_from("<Q", image, 0x28)
    struct.pack_into("<H", image, 0x3C, 0)  # The count is then the first header's size.
    struct.pack_into("<Q", image, table + 32, 2**17 + 1)
    image = with_segment(image, MB, 0x9000, 1024 * MB, flags=6)
    struct.pack_into("<I", image, 64 + 56, 2)  # PT_DYNAMIC
    elf = ElfFile(sparse(image.ljust(MB, b"\0") + struct.pack("<QQ", 1, 0) * (2**14 + 1)))
    assert (elf.sections, len(elf.segments), len(elf.dynamic_entries())) == ([], 1, 2**14)
