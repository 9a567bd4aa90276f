"""From a series of snapshots to the holders that grow."""

import pytest

from ebpfprof.analysis.memory.growth import GrowthFinder
from ebpfprof.analysis.memory.trend import Shape
from ebpfprof.capture.collectors.snapshots.growth import GrowthWatch
from ebpfprof.capture.collectors.snapshots.series import Series
from ebpfprof.common.snapshots import NO_HOLDER, Fate, Holder, Parts, Role, Snapshot, TypeTotal
from ebpfprof.common.units import SECOND

MB = 1_000_000


def growing(sizes_at, seconds=30):
    """`sizes_at(second)` has the bytes by path, without what lies below each. Returns rates."""
    series = Series()
    for second in range(0, seconds, 2):
        own, holders = sizes_at(second), []
        for path in own:
            size = sum(each for below, each in own.items() if below.startswith(path))
            above = path.removesuffix("[]") if path.endswith("[]") else path.rpartition(".")[0]
            parent = list(own).index(above) if above else NO_HOLDER
            fate = Fate.GARBAGE if path == "garbage" else Fate.HELD
            types = [TypeTotal("Order", Role.OWN, True, size // 100, size)]
            holders.append(Holder(path, parent, fate, size // 100, size, 0, types))
        series.add(second * SECOND, Snapshot(50 * MB, Parts(managed_live=50 * MB), [], holders))
    history = series.history(1)
    assert history.is_valid([1], 0) and len(history.times_ns) <= 18
    found = (each for each in GrowthFinder(history).find() if each.trend.shape == Shape.GROWING)
    found = (each for each in found if not each.taken_from)
    return {each.holder.path: pytest.approx(each.trend.rate, rel=0.01) for each in found}


def test_the_field_that_grows_is_named_and_not_its_full_neighbour():
    found = growing(lambda t: {"app": MB, "app.cache": 9 * MB, "app.pending": MB * (t + 1)})
    assert found == {"app.pending": MB}


def test_growth_is_counted_once_at_each_depth():
    found = growing(lambda t: {"a": MB * (t + 1), "a.b": 2 * MB * (t + 1), "a.b.c": 3 * MB * t + 1})
    assert found == {"a": MB, "a.b": 2 * MB, "a.b.c": 3 * MB}


def test_a_container_is_named_and_not_its_elements():
    assert growing(lambda t: {"rows": MB, "rows[]": MB * (t + 1)}) == {"rows": MB}


def test_work_that_passes_from_one_field_to_another_is_no_leak():
    assert not growing(lambda t: {"job": MB, "job.todo": MB * (40 - t), "job.done": MB * (t + 1)})


def test_a_leak_is_found_beside_a_field_that_swings_widely():
    def sizes(t):
        return {"app": MB, "app.batch": 90 * MB * (t * t % 7) + MB, "app.log": MB * (t + 1)}

    assert growing(sizes) == {"app.log": MB}


def test_garbage_is_no_leak():
    assert not growing(lambda t: {"garbage": MB * (t + 1)})


def test_a_leak_of_a_day_keeps_its_rate():
    assert growing(lambda t: {"log": 100 * (t + 1)}, seconds=86_400) == {"log": 100}


@pytest.mark.parametrize(
    ("size_at", "grows"),
    [
        (lambda t: 50 * MB + 100 * t, True),
        (lambda t: 50 * MB, False),
        (lambda t: MB * min(t, 100), False),
        (lambda t: 50 * MB + 9 * MB * (t > 50_000), False),
    ],
)
def test_the_daemon_notices_growth_of_any_pace(size_at, grows):
    watch = GrowthWatch(30 * SECOND, MB)
    for second in range(0, 86_400, 15):
        watch.add(second * SECOND, size_at(second))
    assert bool(watch.half_ns) == grows
