import os
import struct
import zlib
from pathlib import Path

import pytest
import zstandard

from ebpfprof.common.unwind_rules import RuleKind
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from tests.unit.worker.handmade_elf import SHF_COMPRESSED, elf_image, in_memory
from tests.unit.worker.unwind_stepper import rule_at


def test_a_debug_link_cannot_name_a_folder():
    with in_memory(elf_image(b"", {".gnu_debuglink": b"../../x\0" + bytes(4)})) as elf:
        assert elf.debug_link is None


@pytest.mark.parametrize(("method", "compress"), [(1, zlib.compress), (2, zstandard.compress)])
@pytest.mark.parametrize(
    ("size", "cause"), [(9, "corrupt"), (1 << 29, "corrupt"), (1 << 40, "large")]
)
def test_a_forged_decompressed_size(method, compress, size, cause):
    data = struct.pack("<IIQQ", method, 0, size, 1) + compress(bytes(1000))
    image = elf_image(b"", {".debug_info": (SHF_COMPRESSED, data)})
    with in_memory(image) as elf, pytest.raises(BadBinary, match=cause):
        elf.section(".debug_info")


def test_the_vdso_from_memory():
    line = next(m for m in Path("/proc/self/maps").read_text().split("\n") if "[vdso]" in m)
    start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
    with open("/proc/self/mem", "rb") as memory:
        image = os.pread(memory.fileno(), end - start, start)
    with in_memory(image) as elf:
        table, (starts, _) = unwind_table(elf), function_ranges(elf)
    assert len(starts) >= 4
    assert {rule_at(table, int(start))["kind"] for start in starts} == {RuleKind.CFA}
