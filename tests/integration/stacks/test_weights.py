"""A CPU sample weighs its timer's period, so that totals are right at any rate."""

import math
import random

import pytest

from tests import profiling


@pytest.mark.parametrize("seed", range(2))
def test_weights_are_periods_and_add_up_to_the_programs_clock(build, tmp_path, seed):
    chance = random.Random(seed)
    hz, seconds = chance.randrange(300 * 4**seed, 900 * 4**seed), chance.choice([0.4, 0.5, 0.6])
    flags = [*profiling.CPU_ONLY, "--hz", hz]
    profile = profiling.run(tmp_path / "run", [build("nested.c"), seconds], flags)
    period = round(1e9 / hz)
    assert all(weight % period == 0 for weight in profile.stacks.values())
    assert profile.stacks.total() == profile.report["cpu"]["samples"] * period
    for function, share in (("heavy", 0.75), ("light", 0.25)):
        # On a shared CPU, which timer ticks find the program running is a matter of chance.
        expected = seconds * share * hz
        assert abs(profile.under(function).total() / period - expected) <= 5 * math.sqrt(expected)
