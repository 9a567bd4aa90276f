"""A damaged file gives BadBinary or a well-formed table, and nothing else."""

import random
import tracemalloc

import numpy as np
import pytest

from ebpfprof.binary.elf import BadBinary
from ebpfprof.binary.unwind import function_ranges, regions, unwind_table
from tests.binary.handmade_elf import TEXT, elf_image, in_memory
from tests.binary.unwind_stepper import rule_at

EXTREMES = [b"\xff" * 8, bytes(8), b"\xff" * 7 + b"\x7f", b"\x80" * 12, b"\xff\xff\xff\x7f"]


def damaged_copies(image, count, seed):
    with in_memory(image) as elf:
        places = [(0, 64 + 56 * 13), (len(image) - 64 * len(elf.sections), len(image))]
        places += [
            (s.offset, s.offset + s.size)
            for s in elf.sections
            if s.size and (s.flags & 4 or "frame" in s.name or s.type in (2, 6, 7, 11))
        ]
    generator = random.Random(seed)
    for _ in range(count):
        copy = bytearray(image)
        if generator.random() < 0.2:
            copy[0x28:0x30] = bytes(8)
        place = generator.choice(places[:2] + places)
        for _ in range(generator.choice([1, 3, 20])):
            at = generator.randrange(*place)
            damage = generator.choice([generator.randbytes(1), generator.choice(EXTREMES)])
            copy[at : at + len(damage)] = damage
        yield copy[: generator.randrange(len(copy))] if generator.random() < 0.05 else copy


def loads(image):
    try:
        with in_memory(image) as elf:
            table, (starts, ends) = unwind_table(elf), function_ranges(elf)
            assert isinstance(elf.build_id, str)
    except BadBinary:
        return False
    assert (np.diff(table.pcs.astype(np.int64)) > 0).all()
    assert table.rule_indexes[-1] == 0
    assert table.rule_indexes.max() < len(table.rules)
    assert (starts < ends).all()
    assert (ends[:-1] <= starts[1:]).all()
    return True


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("flags", [[], ["-g", "-gz", "-fno-asynchronous-unwind-tables"]])
def test_random_damage(build, flags):
    image = build("cfi_tour.c", *flags).read_bytes()
    loaded = sum(map(loads, damaged_copies(image, 150, seed=1)))
    assert 100 < loaded < 150


def test_forged_sizes_allocate_nothing(build):
    image = build("cfi_tour.c").read_bytes()
    with in_memory(image) as elf:
        sizes = [len(image) - 64 * (number + 1) + 32 for number in range(len(elf.sections))]
    tracemalloc.start()
    try:
        for at in sizes:
            loads(image[:at] + (200 << 20).to_bytes(8, "little") + image[at + 8 :])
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
