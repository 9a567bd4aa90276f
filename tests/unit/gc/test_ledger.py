"""The managed profiles add up to the runtime's own total, whatever the samples say."""

from collections import Counter

import numpy as np
import pytest

from ebpfprof.capture.collectors.gc.ledger import Ledger
from ebpfprof.recording.model import Unmeasured

EVENT = np.dtype([("time", "u8"), ("stack", "u8"), ("weight", "i8")])
A, B, SKIPPED = 1000, 1001, Unmeasured.SKIPPED


def settled(ledger, horizon, final=False):
    weights = Counter()
    for _, stack, weight in ledger.settle(horizon, horizon, final).tolist():
        weights[stack] += weight
    return weights


def ledger_with(samples, readings, estimated=False):
    ledger = Ledger(np.zeros(1, EVENT))
    ledger.add_samples(np.array(samples, EVENT), estimated)
    ledger.add_totals(*np.array(readings, np.uint64).T)
    return ledger


@pytest.mark.parametrize(
    ("growth", "estimated", "expected"),
    [
        (1000, False, {A: 300, B: 100, SKIPPED: 600}),
        (200, False, {A: 150, B: 50}),
        (1000, True, {A: 750, B: 250}),
        (1 << 40, False, {A: 300, B: 100, SKIPPED: (1 << 40) - 400}),
    ],
)
def test_samples_are_held_to_the_counter(growth, estimated, expected):
    ledger = ledger_with([(2, A, 300), (3, B, 100)], [(1, 5000), (4, 5000 + growth)], estimated)
    assert settled(ledger, 5) == expected
    assert ledger.booked == growth


def test_growth_waits_for_the_samples_of_a_window_that_is_still_open():
    ledger = ledger_with([(2, A, 100)], [(1, 0), (3, 100), (9, 300)])
    assert settled(ledger, 5) == {A: 100}
    ledger.add_samples(np.array([(8, B, 200), (11, A, 7)], EVENT), estimated=False)
    assert settled(ledger, 12) == {B: 200}
    assert settled(ledger, 12, final=True) == {A: 7}
