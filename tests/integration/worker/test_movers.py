"""The signs of a program that moves its code, in its machine code."""

import os
import sys

import pytest

from ebpfprof.arch.x86_64.memory_calls import memory_calls
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.movers import FindMover
from ebpfprof.worker.movers import maps_files_as_code, replaces_code
from tests import needs
from tests.movers import PRELOADED, SMALL, STATIC, mover


def signs_of(path):
    fd = os.open(path, os.O_RDONLY)
    try:
        return FindMover().run([fd])
    finally:
        os.close(fd)


@pytest.mark.parametrize("technique", ["-DREMAP", "-DCOPY_BACK", "-DMEMFD"])
@pytest.mark.parametrize(
    ("compiler", "flags"),
    [
        ("gcc", ()),
        ("gcc", ("-O0",)),
        ("gcc", ("-fno-plt", "-s")),
        ("gcc", ("-fcf-protection", "-Wl,-z,ibtplt")),
        ("gcc", (*STATIC, "-s")),
        ("gcc", ("-DRAW",)),
        ("gcc", ("-DRAW", "-O0")),
        ("gcc", ("-DGENERIC",)),
        ("gcc", PRELOADED),
        ("clang", ("-Oz",)),
        ("clang", ("-DRAW",)),
        ("clang", ("-DGENERIC", "-Oz")),
        ("musl-gcc", STATIC),
    ],
)
def test_a_mover_is_seen(build, technique, compiler, flags):
    signs = signs_of(mover(build, SMALL, technique, *flags, compiler=compiler))
    assert signs.maps_files_as_code if technique == "-DMEMFD" else signs.replaces_code


def test_a_mover_can_hide(build):
    signs = signs_of(mover(build, "-DHIDDEN"))
    assert signs.large and not (signs.replaces_code or signs.maps_files_as_code)


def test_v8_alone_is_no_mover():
    """Node has V8's calls in .text, and its own mover in another section."""
    with open(needs.tool("node"), "rb") as file:
        elf = ElfFile(file.fileno())
        calls, stub = memory_calls(elf), elf.section_header("lpstub")
    others = [call for call in calls if not 0 <= call.address - stub.address < stub.size]
    assert replaces_code(calls)
    assert not (replaces_code(others) or maps_files_as_code(others))


def test_other_users_of_mmap_are_no_movers(build):
    libraries = ("libjemalloc.so.2", "libtcmalloc.so.4", "libgc.so.1", "libffi.so.8")
    paths = [
        *(needs.file(needs.LIBRARIES / name) for name in libraries),
        *(sys.executable, needs.tool("haproxy"), needs.tool("go"), needs.tool("gdb")),
    ]
    assert [path for path in paths if signs_of(path).replaces_code] == []
    for allocator in ("libjemalloc.so.2", "libmimalloc.so.2"):
        assert not signs_of(needs.file(needs.LIBRARIES / allocator)).may_make_code
    static = signs_of(build("heap_ledger.c", "-static", "-pthread"))
    assert not (static.replaces_code or static.maps_files_as_code or static.may_make_code)
