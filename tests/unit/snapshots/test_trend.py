"""Which series of sizes count as growing."""

import numpy as np
import pytest

from ebpfprof.analysis.memory.trend import Shape, trend
from ebpfprof.common.units import SECOND

SECONDS = np.arange(0, 30, 1.7)
MB = 1_000_000


def judge(sizes, seconds=SECONDS):
    sizes = [None if np.isnan(size) else int(size) for size in sizes]
    return trend([int(each * SECOND) for each in seconds], sizes, least_gain=48_000)


GROWING = {
    "steady": MB * SECONDS + 1,
    "small beside a large holder": 5000 * MB + MB * SECONDS,
    "one torn snapshot": np.where(np.arange(len(SECONDS)) == 12, 100, MB * SECONDS + 1),
    "two torn snapshots": np.where(np.isin(range(len(SECONDS)), (9, 14)), 100, MB * SECONDS + 1),
    "the last snapshot torn": np.where(SECONDS[-1] == SECONDS, 100, MB * SECONDS + 1),
    "one snapshot lacks it": np.where(np.arange(len(SECONDS)) == 12, np.nan, MB * SECONDS + 1),
    "its table doubles": MB * SECONDS + np.where(SECONDS > 19, 40 * MB, 1),
    "rare, huge blocks": 5 * MB * (SECONDS // 5) + 1,
    "a cache fills first": MB * SECONDS + 9 * MB * np.minimum(SECONDS, 8) + 1,
    "with churn": MB * SECONDS + np.random.default_rng(1).uniform(1, 3 * MB, len(SECONDS)),
}
NOT_GROWING = {
    "constant": np.full(len(SECONDS), MB),
    "one step": np.where(SECONDS > 19, 40 * MB, MB),
    "two steps": MB + 9 * MB * (SECONDS > 14) + 9 * MB * (SECONDS > 24),
    "full early": MB * np.minimum(SECONDS, 9) + 1,
    "full late": MB * np.minimum(SECONDS, 23) + 1,
    "filling ever more slowly": 50 * MB * (1 - np.exp(-SECONDS / 8)) + 1,
    "a sawtooth": MB * (SECONDS % 7) + 1,
    "emptied at the end": np.where(SECONDS > 27, 100, MB * SECONDS + 1),
    "shrinking": MB * (40 - SECONDS),
    "too little": MB + 100 * SECONDS,
}


@pytest.mark.parametrize("name", GROWING)
def test_a_leak_grows_at_its_rate(name):
    found = judge(GROWING[name])
    assert found.shape == Shape.GROWING and found.rate == pytest.approx(MB, rel=0.2)


@pytest.mark.parametrize("name", NOT_GROWING)
def test_other_shapes_do_not_grow(name):
    assert judge(NOT_GROWING[name]).shape != Shape.GROWING


def test_lost_blocks_grow_although_stale_pointers_hide_some():
    """As seen in HAProxy, whose lost blocks point to one another."""
    kilobytes = [1763, 3263, 3638, 3885, 4888, 6811, 7480, 6551, 7423, 8390, 9051, 10291, 9699]
    sizes = [1000 * each for each in (*kilobytes, 10333, 10818, 11734, 11815, 12318)]
    found = trend([int(each * SECOND) for each in SECONDS], sizes, lost=True)
    assert found.shape == Shape.GROWING


def test_noise_among_lost_blocks_is_no_growth():
    random, times = np.random.default_rng(4), [int(each * SECOND) for each in SECONDS]
    noise = random.integers(MB, 9 * MB, (2000, len(times))).tolist()
    assert sum(trend(times, each, lost=True).shape == Shape.GROWING for each in noise) <= 1


def test_a_cache_that_has_filled_is_told_from_one_that_never_grew():
    assert judge(NOT_GROWING["full late"]).shape == Shape.STOPPED
    assert judge(NOT_GROWING["constant"]).shape == Shape.FLAT


@pytest.mark.parametrize(("count", "most"), [(18, 0), (9, 4), (6, 30)])
def test_noise_is_hardly_ever_taken_for_growth(count, most):
    random, seconds = np.random.default_rng(2), np.linspace(0, 30, count)
    shapes = [judge(random.uniform(MB, 9 * MB, count), seconds).shape for _ in range(2000)]
    assert shapes.count(Shape.GROWING) <= most


def test_a_queue_that_wanders_is_seldom_taken_for_growth():
    random = np.random.default_rng(3)
    walks = 50 * MB + random.normal(0, MB, (2000, len(SECONDS))).cumsum(axis=1)
    assert sum(judge(walk).shape == Shape.GROWING for walk in walks) <= 20
