"""A short, seeded round of what `make fuzz` does, without its guidance by coverage."""

import random

import pytest

from tests.fuzz.limits import Hang, attempt
from tests.fuzz.targets import TARGETS

EXTREMES = [b"\xff" * 8, bytes(8), b"\xff" * 7 + b"\x7f", b"\x80" * 12, b"\xff\xff\xff\x7f", b"\n"]


def damaged(seed, chance):
    data = bytearray(seed)
    used = [at for at, byte in enumerate(seed) if byte]
    for at in chance.sample(used, chance.choice([1, 3, 20, 100])):
        damage = chance.choice([chance.randbytes(1), chance.choice(EXTREMES)])
        data[at : at + len(damage)] = damage
    return bytes(data[: chance.randrange(len(data))] if chance.random() < 0.05 else data)


@pytest.mark.parametrize("name", TARGETS)
def test_damaged_input_is_read_or_refused(name):
    target, chance = TARGETS[name], random.Random(1)
    seeds = list(target.seeds())
    assert any(attempt(target.parse, seed) for seed in seeds)
    found = {attempt(target.parse, damaged(chance.choice(seeds), chance)) for _ in range(300)}
    assert len(found) > 1, "the damage never reached the parser"


def test_hangs_and_greed_are_noticed(monkeypatch):
    with pytest.raises(MemoryError):
        attempt(bytearray, 1 << 30)
    monkeypatch.setattr("tests.fuzz.limits.CPU_SECONDS", 0.05)
    with pytest.raises(Hang):
        attempt(lambda _: [None for _ in iter(int, 1) if False], b"")
