"""Which processes get snapshots, on a clock of the test's own."""

import pytest

from ebpfprof.analysis.memory.growth import GrowthFinder
from ebpfprof.analysis.memory.trend import Shape, can_judge
from ebpfprof.capture.collectors.snapshots import schedule
from ebpfprof.capture.collectors.snapshots.series import Series
from ebpfprof.common.snapshots import NO_HOLDER, Fate, HeapTotals, Holder, Parts, Snapshot
from ebpfprof.common.units import SECOND

MB, HOUR = 1_000_000, 3600


def snapshot_of(size):
    holders = [Holder("log", NO_HOLDER, Fate.HELD, 1, size, 0, [])]
    heaps = [HeapTotals("heap", False, 1, size, size, 0)]
    return Snapshot(size, Parts(native_live=size), heaps, holders)


def run(pace, seconds, sizes_at, may_read=lambda process: True, cost_ns=SECOND // 20):
    """Returns each process's last series, and the seconds at which each got a snapshot."""
    plan, last, taken = schedule.Schedule(pace), {}, {}
    for now in range(SECOND, seconds * SECOND, pace.look_ns):
        plan.look(now, sizes := sizes_at(now // SECOND), may_read)
        while (process := plan.next(now)) is not None:
            watched = plan.watched[process]
            last[process] = watched.series
            watched.series.add(now, snapshot_of(sizes[process]))
            taken.setdefault(process, []).append(now // SECOND)
            plan.spend(now, cost_ns)
            if pace is schedule.DAEMON:
                plan.end_if_settled(watched, now)
    return last, taken


def grows(series):
    history = series.history(1)
    found = GrowthFinder(history).find() if can_judge(history.times_ns) else []
    return any(each.trend.shape == Shape.GROWING for each in found)


@pytest.mark.parametrize("per_day", [26 * MB, 500 * MB])
def test_the_daemon_follows_a_slow_leak_without_a_break(per_day):
    last, taken = run(schedule.DAEMON, 12 * HOUR, lambda t: {"a": 200 * MB + per_day * t // 86_400})
    assert grows(last["a"]) and last["a"].times[0] // SECOND == taken["a"][0] < 4 * HOUR
    assert taken["a"][-1] > 11 * HOUR


def test_the_daemon_leaves_a_cache_alone_once_it_has_filled():
    last, taken = run(schedule.DAEMON, 3 * HOUR, lambda t: {"a": MB + MB * min(t, 720)})
    assert not grows(last["a"]) and taken["a"][-1] < HOUR


def test_the_one_worker_of_many_that_leaks_gets_its_snapshots():
    def sizes(second):
        return dict.fromkeys(range(40), 9 * MB) | {39: 9 * MB + 90_000 * second}

    last, _ = run(schedule.LEAKS, 30, sizes, cost_ns=SECOND)
    assert grows(last[39])


def test_a_process_that_may_not_be_read_gets_none():
    _, taken = run(schedule.DAEMON, HOUR, lambda t: dict.fromkeys("ab", MB * t), lambda p: p == "a")
    assert set(taken) == {"a"}


def test_the_daemon_keeps_to_its_share_of_a_core():
    _, taken = run(
        schedule.DAEMON, HOUR, lambda t: dict.fromkeys("abc", MB * t), cost_ns=2 * SECOND
    )
    assert 2 * sum(map(len, taken.values())) <= 0.01 * HOUR + 3


def test_snapshots_that_lack_the_heap_do_not_end_a_verdict():
    series = Series()
    for second in range(2, 30, 2):
        unread = Snapshot(MB, Parts(other=MB))
        series.add(second * SECOND, snapshot_of(MB * second) if second < 24 else unread)
    assert grows(series) and not series.has_latest
