"""The ranges of the lines' shares, where windows leave them rough."""

from collections import Counter

import numpy as np
import pytest

from ebpfprof.analysis.heap.shares import rough_shares
from ebpfprof.recording.heap_facts import WINDOW_GROUPS


@pytest.mark.parametrize(
    ("amounts", "ranges"),
    [
        ({(1, "parse"): 500, (2, "render"): 500}, {"parse": (0.2, 0.8), "render": (0.2, 0.8)}),
        ({(1, "parse"): 997, (2, "render"): 3}, {}),
        ({(1, "parse"): 300, (1, "render"): 200, (2, "parse"): 330, (2, "render"): 170}, {}),
        ({(1, "parse"): 1000}, {}),
        ({}, {}),
    ],
)
def test_shares_have_a_range_where_they_rest_on_each_threads_scale(amounts, ranges):
    found = rough_shares(amounts, {}, 500, 4000)
    assert found == {line: pytest.approx(span) for line, span in ranges.items()}


def of_one_thread(windows):
    """Each line's share and the rough ones' ranges, from the bytes that each window stands for."""
    by_thread, by_group = Counter(), Counter()
    for number, window in enumerate(windows):
        for line, size in window.items():
            by_thread[1, line] += size
            by_group[number % WINDOW_GROUPS, line] += size
    total = by_thread.total()
    shares = {line: size / total for (_, line), size in by_thread.items()}
    return shares, rough_shares(by_thread, by_group, total // 2, total * 2)


def test_lines_that_every_window_meets_have_no_range():
    paces = np.random.default_rng(1).integers(1, 100, 50).tolist()
    _, ranges = of_one_thread({"parse": 700 * pace, "render": 300 * pace} for pace in paces)
    assert not ranges


def test_a_line_that_one_window_met_may_have_next_to_nothing():
    shares, ranges = of_one_thread([{"parse": 1000}] * 49 + [{"start_up": 60_000}])
    assert shares["start_up"] > 0.5
    assert ranges["start_up"].low == 0 and ranges["parse"].high == 1


def test_groups_that_hold_more_than_their_line_give_it_no_range():
    by_thread = {(1, "parse"): 1_000_000, (1, "[other]"): 1000}
    assert not rough_shares(by_thread, {(3, "[other]"): 200_000}, 500_000, 2_000_000)


def test_the_ranges_hold_the_truth_of_a_program_with_phases():
    paces, parts = np.array([1000, 3000, 500, 8000]), np.array([0.4, 0.2, 0.3, 0.1])
    truth = paces * parts / (paces @ parts)
    random, held = np.random.default_rng(1), []
    for _ in range(200):
        phases = random.choice(len(parts), 60, p=parts).tolist()
        shares, ranges = of_one_thread({phase: int(paces[phase])} for phase in phases)
        for phase, share in shares.items():
            low, high = ranges.get(phase, (share - 0.05, share + 0.05))
            held.append(low <= truth[phase] <= high)
    assert np.mean(held) > 0.95


def test_a_line_whose_burst_was_cut_off_may_have_far_more():
    found = rough_shares({(1, "steady"): 900, (1, "burst"): 100}, {}, 1000, 10_000, {"burst": 9000})
    assert found["steady"] == pytest.approx((0.09, 0.9))
    assert found["burst"] == pytest.approx((0.1, 0.91))


def test_bursts_that_were_cut_off_do_not_cancel_out():
    found = rough_shares({(1, "a"): 10, (1, "b"): 10}, {}, 20, 1980, {"a": 980, "b": 980})
    assert found["a"] == found["b"] == pytest.approx((0.01, 0.99))


def test_a_burst_that_was_cut_off_casts_no_doubt_on_a_threads_scale():
    found = rough_shares({(1, "steady"): 900, (2, "burst"): 100}, {}, 1000, 10_000, {"burst": 9000})
    assert (found["steady"].high, found["burst"].low) == pytest.approx((0.9, 0.1))
