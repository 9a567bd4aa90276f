"""Forged sizes and endless code cost little. tests/fuzz has the random damage."""

import tracemalloc

from ebpfprof.arch.x86_64.unwind import regions
from ebpfprof.worker.unwind import unwind_table
from tests.fuzz.limits import attempt
from tests.fuzz.targets import cfi
from tests.unit.worker.handmade_elf import TEXT, elf_image, in_memory
from tests.unit.worker.unwind_stepper import rule_at


def test_forged_sizes_allocate_nothing(build):
    image = build("cfi_tour.c").read_bytes()
    with in_memory(image) as elf:
        sizes = [len(image) - 64 * (number + 1) + 32 for number in range(len(elf.sections))]
    tracemalloc.start()
    try:
        for at in sizes:
            attempt(cfi, image[:at] + (200 << 20).to_bytes(8, "little") + image[at + 8 :])
        assert tracemalloc.get_traced_memory()[1] < 20 << 20
    finally:
        tracemalloc.stop()


def test_the_work_on_code_without_cfi_is_bounded(monkeypatch):
    monkeypatch.setattr(regions, "MAX_STEPS", 3000)
    push_pop_return = b"\x53\x5b\xc3"
    with in_memory(elf_image(push_pop_return * 1_000_000, {})) as elf:
        table = unwind_table(elf)
    assert rule_at(table, TEXT + 1)["cfa_offset"] == 16
    assert table.pcs[-1] <= 3000
