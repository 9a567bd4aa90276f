"""The real sampler's weights, for seeded sizes and intervals. Its own dice cannot be seeded."""

import math
import random

import pytest

from tests import profiling
from tests.integration.heap import programs

SIGMAS = 5


def assert_unbiased(estimate, count, weight):
    """Each of `count` blocks is drawn one time in `weight`, and then stands for that many."""
    assert estimate % weight == 0
    assert abs(estimate - count) <= SIGMAS * math.sqrt(count * (weight - 1))


@pytest.mark.parametrize("seed", range(3))
def test_weights_are_whole_and_unbiased_at_every_size(build, tmp_path, seed):
    chance = random.Random(seed)
    interval = chance.randrange(2 * 4**seed, 4 * 4**seed) * 100 + chance.randrange(100)
    sizes = [interval - 1, interval, interval + 1]
    sizes += [math.ceil(interval / chance.uniform(1, 30)) for _ in range(5)]
    weights = [math.ceil(interval / size) for size in sizes]
    counts = [4 * chance.randrange(200, 300) * weight for weight in weights]
    command = [programs.built(build, "heap_sizes.c")]
    command += [number for pair in zip(sizes, counts, strict=True) for number in pair]
    env = programs.patched(tmp_path, programs.FIXED_INTERVAL.format(interval))
    with (
        programs.waiting(command) as process,
        profiling.attached(tmp_path / "r", process.pid, flags=programs.UNBUDGETED, env=env) as run,
    ):
        programs.go(process)
        ledger = programs.read_ledger(process)

    found, total = programs.measured(run), 0
    for site, (size, weight) in enumerate(zip(sizes, weights, strict=True)):
        blocks, allocated, frees, freed = found[f"site_{site}"]
        true_blocks, _, true_frees, _ = ledger[f"site_{site}"]
        assert (allocated, freed) == (blocks * size, frees * size)
        assert_unbiased(blocks, true_blocks, weight)
        assert_unbiased(blocks - frees, true_blocks - true_frees, weight)
        total += blocks // weight
    assert run.report["heap"]["samples"] == total
