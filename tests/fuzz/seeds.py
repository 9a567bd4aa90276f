"""First inputs for the fuzzer: what real toolchains write, cut down to a few kilobytes."""

import functools
import os
import re
import struct
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.runtimes.go.worker.module import find_module
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import entries
from tests import needs
from tests.conftest import PROGRAMS
from tests.integration.runtimes.go_programs import STRIPPED, build_go
from tests.unit.worker import handmade_elf

_UNPADDED = "-Wl,-z,noseparate-code,-z,norelro,-z,max-page-size=16,-z,common-page-size=16"
_GO_FUNCTIONS = (
    *("main.main", "main.clock", "runtime.goexit", "runtime.mcall", "runtime.asmcgocall"),
    *("runtime.systemstack", "runtime.sigtramp", "runtime.sigreturn", "runtime.newproc"),
    "runtime.sigreturn__sigaction",
)


def cfi():
    yield (program := _linked("cfi_tour.c", "-s"))
    yield _without_sections(program)
    yield _linked("cfi_tour.c", "-g1", "-fno-asynchronous-unwind-tables")
    yield _linked("cfi_tour.c", "-g1", "-gz", "-fno-asynchronous-unwind-tables")
    for library in ("libc.so.6", "libcrypto.so.3"):
        yield _varied_programs(needs.file(needs.LIBRARIES / library))


def usdt():
    """Our own markers, then the same file with the operands of Python's and libstdc++'s."""
    yield (program := _linked("probed.c", "-pthread"))
    with handmade_elf.in_memory(program) as elf:
        addresses = next(note.data[:24] for note in elf.notes if note.owner == "stapsdt")
    for path in (Path("/usr/bin/python3"), needs.LIBRARIES / "libstdc++.so.6"):
        with open(needs.file(path), "rb") as file:
            texts = [n.data[24:] for n in ElfFile(file.fileno()).notes if n.owner == "stapsdt"]
        notes = b"".join(handmade_elf.note(b"stapsdt", 3, addresses + text) for text in texts)
        yield _rewritten(program, ".note.stapsdt", notes)


def gopclntab():
    """The first byte chooses a release of Go. The rest is written over its program's table."""
    for choice in (b"\0", b"\1"):
        yield choice + go_program(choice).original


def perf_map():
    with tempfile.TemporaryDirectory() as folder:
        command = [needs.tool("node"), "--perf-basic-prof", "-p", "process.pid"]
        path = Path(f"/tmp/perf-{int(subprocess.check_output(command, cwd=folder))}.map")
    lines = path.read_bytes().splitlines(keepends=True)
    path.unlink()
    yield b"".join(lines[:: len(lines) // 30])
    yield b"".join(lines[-10:] * 2)
    yield (
        b"0x00007f1c58ec8b20 0x00000000000001d8 long java.util.Map.get(int, long[])\n"
        b"41b3f0d0 2c (wrapper managed-to-native) int A.B`1<int>:Get (int,string)\n"
        b"0x7f3a5c000a40 98 $lists:map/2-CodeInfoPrologue\n"
    )


def hex_numbers(text):
    return [int(digits, 16) for digits in re.findall(rb"[0-9a-f]{4,16}", text)]


def go_program(choice):
    return _go_program("debian" if choice == b"\1" else "current")


class GoProgram:
    """A Go program is megabytes long. This one lists a few functions, and its input is only the
    bytes that describe them."""

    def __init__(self, release):
        self._fd = os.memfd_create("go")
        os.write(self._fd, build_go(release, "tour", *STRIPPED).read_bytes())
        elf = ElfFile(self._fd)
        module, section = find_module(elf), elf.section_header(".gopclntab")
        go, table = GoFunctions(elf, module), module.table
        function_data = go.function_data
        chosen = sorted({go.find(name) for name in _GO_FUNCTIONS} - {None})
        names, units, _, pc_tables, index = struct.unpack_from("<5Q", table, 32)
        rows = [struct.unpack_from("<II", table, index + 8 * n) for n in [*chosen, chosen[-1] + 1]]
        os.pwrite(self._fd, np.array(rows, "<u4").tobytes(), section.offset + index)
        os.pwrite(self._fd, struct.pack("<Q", len(chosen)), section.offset + 8)

        places, trees = {(0, 72), (index, 8 * len(rows))}, []
        for _, record in rows[:-1]:
            words = struct.unpack_from("<24I", table, index + record)
            places |= {(index + record, 96), (names + words[1], 24), (units + 4 * words[8], 8)}
            places |= {(pc_tables + at, 32) for at in (*words[4:7], *words[12:14]) if at < index}
            trees += [function_data + at for at in words[16:19] if at < len(table)]
        self._places = sorted((section.offset + at, size) for at, size in places)
        self._places += [(_offset(elf, address), 32) for address in trees if elf.read(address, 1)]
        image = elf.read_at(0, elf.size)
        pointers = struct.pack("<QQ", section.address, section.address + names)
        self._places += [(image.index(pointers), 41 * 8), (64, 56 * 6)]
        self._places += [(image.index(struct.pack("<QQ", section.offset, section.size)) - 24, 64)]
        self.original = b"".join(image[at : at + size] for at, size in self._places)
        spans = [np.linspace(go.starts[n], go.ends[n] - 1, 6) for n in chosen]
        self._addresses = np.concatenate(spans).astype(np.uint64)

    def patched(self, patch):
        """The program with `patch` in place of `original`, and addresses in its functions."""
        patch += self.original[len(patch) :]
        for at, size in self._places:
            os.pwrite(self._fd, patch[:size], at)
            patch = patch[size:]
        return ElfFile(self._fd), self._addresses


_go_program = functools.cache(GoProgram)


def _offset(elf, address):
    return next(s.offset + address - s.address for s in elf.segments[::-1] if s.address <= address)


def _linked(source, *flags):
    with tempfile.NamedTemporaryFile() as output:
        command = [needs.tool("gcc"), "-Os", _UNPADDED, PROGRAMS / source, "-o", output.name]
        subprocess.run([*command, *flags], check=True)
        return Path(output.name).read_bytes()


def _without_sections(image):
    return image[:0x28] + bytes(8) + image[0x30:]


def _rewritten(image, name, contents):
    with handmade_elf.in_memory(image) as elf:
        old = elf.section_header(name)
    place = struct.pack("<QQ", len(image), len(contents))
    return image.replace(struct.pack("<QQ", old.offset, old.size), place) + contents


def _varied_programs(path):
    """The FDEs of a library with the most unusual bytes, and enough to be decoded side by side."""
    with open(path, "rb") as file:
        data, fdes = entries.eh_frame(ElfFile(file.fileno()))
    programs = {data[at : at + size].tobytes() for at, size in fdes[["program", "program_size"]]}
    programs = sorted(program for program in programs if len(program) < 128)
    # The second byte is the first operation after an advance, and 15 defines a CFA by expression.
    varied = {(program[1:2], b"\x0f\x06" in program): program for program in programs}
    chosen = [*varied.values(), *programs[:: len(programs) // 50]]
    placed = [(handmade_elf.TEXT + 32 * n, 32, program) for n, program in enumerate(chosen)]
    sections = {".eh_frame": handmade_elf.eh_frame(placed)}
    return handmade_elf.elf_image(b"\xcc" * 32 * len(chosen), sections)
