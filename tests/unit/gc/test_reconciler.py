"""The managed profiles add up to the runtime's own total, whatever the samples say."""

from collections import Counter

import numpy as np
import pytest

from ebpfprof.capture.collectors.gc.reconciler import Reconciler
from ebpfprof.recording.model import Unmeasured

EVENT = np.dtype([("time", "u8"), ("stack", "u8"), ("weight", "i8")])
A, B, SKIPPED = 1000, 1001, Unmeasured.SKIPPED


def settled(reconciler, horizon, final=False):
    weights = Counter()
    for _, stack, weight in reconciler.settle(horizon, horizon, final).tolist():
        weights[stack] += weight
    return weights


def reconciler_with(samples, readings, estimated=False):
    reconciler = Reconciler(np.zeros(1, EVENT))
    reconciler.add_samples(np.array(samples, EVENT), estimated)
    reconciler.add_totals(*np.array(readings, np.uint64).T)
    return reconciler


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
    reconciler = reconciler_with(
        [(2, A, 300), (3, B, 100)], [(1, 5000), (4, 5000 + growth)], estimated
    )
    assert settled(reconciler, 5) == expected
    assert reconciler.recorded == growth


def test_growth_waits_for_the_samples_of_a_window_that_is_still_open():
    reconciler = reconciler_with([(2, A, 100)], [(1, 0), (3, 100), (9, 300)])
    assert settled(reconciler, 5) == {A: 100}
    reconciler.add_samples(np.array([(8, B, 200), (11, A, 7)], EVENT), estimated=False)
    assert settled(reconciler, 12) == {B: 200}
    assert settled(reconciler, 12, final=True) == {A: 7}
