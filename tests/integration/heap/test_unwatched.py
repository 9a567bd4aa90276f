"""Time for which no window stands is estimated from the CPU time in it."""

from unittest.mock import MagicMock

import numpy as np
import pytest

from ebpfprof.analysis.heap.accuracy import factors
from ebpfprof.capture.collectors.heap import cpu_clock
from ebpfprof.capture.collectors.heap.cut_bursts import CutBursts
from ebpfprof.capture.collectors.heap.kernel_maps import TALLY
from ebpfprof.capture.collectors.heap.tracker import HeapTracker
from ebpfprof.capture.probes.probe import Gap, Window
from ebpfprof.common.units import SECOND

NOBODY = np.zeros(0, [("tid", np.uint32), ("last", np.uint64, 3)])


class Clock:
    """Of a process that uses one core."""

    taken = 0

    def used_until(self, moment):
        return moment - self.taken

    def take(self, moment):
        used, self.taken = self.used_until(moment), moment
        return used


def stay_armed(tracker, number, since, start, end):
    """It allocates 1,000 bytes a second."""
    times = (second * SECOND for second in (since, start, end, end))
    window = Window(None, number, *times, 0, 0, continuous=since == start, ongoing=True)
    tracker.add_window(window)
    tracker.weigh(window, NOBODY, 1000)
    rows = np.zeros(1, TALLY)
    rows["window"], rows["low"], rows["scale"], rows["high"] = number, 1, 1, 1
    rows["blocks"], rows["bytes"] = end - start, 1000 * (end - start)
    tracker._estimator.add_tallies(rows)


@pytest.mark.parametrize("gap", ["between", "after"])
def test_a_gap_beside_probes_that_stayed_armed(gap):
    """As when a debugger holds them off for 30 s of 50."""
    tracker = HeapTracker(MagicMock(), None, Clock())
    stay_armed(tracker, 1, 0, 0, 10)
    if gap == "between":
        stay_armed(tracker, 2, 10, 40, 50)
    else:
        stay_armed(tracker, 1, 10, 10, 20)
        tracker.add_gap(Gap(None, 20 * SECOND, 50 * SECOND))
    total = 20_000 * (1 + tracker._estimator.settle(tracker._gap_cpu_ns))
    low, high = factors(tracker._estimator.margins(tracker._gap_cpu_ns)["bytes"])
    assert total == pytest.approx(50_000) and low < 0.5 and high > 2


@pytest.mark.parametrize(("unwatched_s", "live"), [(0.1, 453), (6, 0)])
def test_blocks_whose_frees_have_long_been_missed_are_not_live(unwatched_s, live):
    """The budget ends a time in which the probes stayed armed, and pays for no further window."""
    context = MagicMock()
    context.sink.thread_id.return_value = 1
    tracker = HeapTracker(context, None, Clock())
    tracker._emit = tracker._publish_summary = tracker._publish_details = MagicMock()
    stay_armed(tracker, 1, 1, 1, 2)
    rows = np.zeros(1, TALLY)
    rows["stack"], rows["window"], rows["blocks"], rows["bytes"] = 1 << 40, 1, 453, 453 * 128
    rows["low"] = rows["scale"] = rows["high"] = 1
    tracker.add_tallies(rows, 2 * SECOND)
    tracker.publish(2 * SECOND, final=False)
    tracker.add_gap(Gap(None, 2 * SECOND, end := round((2 + unwatched_s) * SECOND)))
    tracker.publish(end, final=False)
    assert tracker._published_level.values[:, 0].sum() == live


@pytest.mark.parametrize("cut", [True, False])
def test_the_rest_of_a_burst_that_the_probes_left_is_allowed_for(cut):
    """One stack allocates 50 blocks each second. Another then gets to 700, of an unknown number."""
    context = MagicMock()
    context.sink.thread_id.return_value = context.sink.since_start.return_value = 1
    context.sink.process_id.return_value = 1
    tracker = HeapTracker(context, None, Clock())
    tracker._emit, tracker.summary.mode = MagicMock(), "sampled"
    for second, blocks in enumerate([(50, 0), (50, 0), (20, 700)], 1):
        times = [SECOND * time for time in (second, second, second + 1, second + 1)]
        tracker.add_window(Window(None, 1, *times, 0, 0, True, second < 3, cut and second == 3))
        rows = np.zeros(2, TALLY)
        rows["stack"], rows["window"], rows["blocks"] = [1 << 40, 1 << 41], 1, blocks
        rows["bytes"] = rows["blocks"] * [1000, 128]
        rows["low"] = rows["scale"] = rows["high"] = 1
        tracker.add_tallies(rows, times[-1])
    tracker._publish_summary()
    unseen = tracker._bursts.unseen
    if cut:
        assert (unseen.stacks.tolist(), unseen.values.tolist()) == (
            [1 << 41],
            [[70_000, 8_960_000]],
        )
        assert tracker.summary.mode == "windowed"
        assert 820 * tracker.summary.margins["blocks"].high == pytest.approx(70_820)
    else:
        assert (len(unseen.stacks), tracker.summary.mode) == (0, "sampled")


@pytest.mark.parametrize(
    ("earlier", "silent_s", "last", "size", "unseen"),
    [
        pytest.param(2000, 0, 600 + 700, 100, 70_000, id="beside its steady calls"),
        pytest.param(700, 60, 600, 100, 60_000, id="long after another"),
        pytest.param(0, 0, 1, 1 << 30, 0, id="one huge block"),
    ],
)
def test_a_burst_is_what_exceeds_a_stacks_usual_calls(earlier, silent_s, last, size, unseen):
    bursts, end = CutBursts(), round((10.3 + silent_s) * SECOND)
    bursts.add_slice(Window(None, 1, 0, 0, end, end, 0, 0, continuous=True, amid_burst=True))
    for blocks, second in ((earlier, 10), (last, 11 + silent_s)):
        rows = np.zeros(1, TALLY)
        rows["stack"], rows["window"], rows["blocks"], rows["bytes"] = 9, 1, blocks, blocks * size
        bursts.add_tallies(rows, rows, second * SECOND)
    assert bursts.unseen.values.sum(axis=0).tolist() == [unseen, unseen * size]


def test_an_estimate_is_dated_when_the_cpu_time_was_used(monkeypatch):
    """The process runs for two seconds, sleeps for five, and runs for three, up to a window."""
    cpu_seconds, second = [0, 1, 2, 2, 2, 2, 2, 2, 3, 4, 5], 0
    monkeypatch.setattr(cpu_clock.time, "monotonic_ns", lambda: (100 + second) * SECOND)
    monkeypatch.setattr(cpu_clock.procfs, "cpu_nanoseconds", lambda _: cpu_seconds[second] * SECOND)
    clock, context = cpu_clock.CpuClock(1), MagicMock()
    while second < 10:
        second += 1
        clock.read()
    tracker, dated = HeapTracker(context, None, clock), {}
    context.sink.thread_id.return_value = 1
    tracker._emit = lambda _, sums, now: dated.update({now // SECOND: sums.values[:, 1].sum()})
    tracker.start = 100 * SECOND
    rows = np.zeros(1, TALLY)
    rows["blocks"], rows["bytes"], rows["span"] = 1, 10, 10 * SECOND
    rows["low"] = rows["scale"] = rows["high"] = 500
    tracker.add_tallies(rows, 110 * SECOND)
    assert dated == {101 + n: 0 if 2 <= n < 7 else 1000 for n in range(10)}
