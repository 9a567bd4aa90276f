import sqlite3
from collections import Counter
from contextlib import closing

import pytest

from ebpfprof.common.symbols import NameSource, Symbol
from ebpfprof.recording import facts, query
from ebpfprof.recording.model import Armed, Names, Readings, Unmeasured, UnwindStatus
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import synthetic
from tests.synthetic import SECOND, Frame, Sample
from tests.unit.recording import oracle

THREE_HOURS = 3 * 3600


@pytest.fixture(scope="module")
def hours(tmp_path_factory):
    samples = oracle.random_samples(1, 500, THREE_HOURS)
    return samples, synthetic.write(tmp_path_factory.mktemp("hours") / "r", samples)


@pytest.mark.parametrize("seed", range(12))
def test_stacks_equal_the_input_under_any_selection(tmp_path, seed):
    samples = oracle.random_samples(seed)
    path = synthetic.write(tmp_path / "r", samples)
    for filters in [{}, *(oracle.random_selection(seed * 10 + n) for n in range(6))]:
        assert synthetic.folded(path, **filters) == oracle.folded(samples, **filters)


def test_rollups_with_late_events_count_everything_once(hours):
    samples, path = hours
    with closing(sqlite3.connect(path)) as database:
        assert {span for (span,) in database.execute("SELECT span_s FROM events")} == {1, 60, 3600}
    for filters in [{}, *(oracle.random_selection(n, THREE_HOURS) for n in range(20))]:
        assert synthetic.folded(path, **filters) == oracle.folded(samples, **filters)


@pytest.mark.parametrize("bucket_ms", [7, 1000, 60_000, 90_000, 3_600_000])
def test_histogram(hours, bucket_ms):
    samples, path = hours
    expected = Counter()
    for sample in oracle.selected(samples, pids=(1,)):
        expected[round(sample.time * 1000) // bucket_ms] += sample.weight
    with Recording.open(path) as recording:
        weights = query.histogram(recording, Selection(pids=(1,)), bucket_ms * 10**6).weights
    assert {int(at): int(weights[at]) for at in weights.nonzero()[0]} == expected


def test_dropping_old_seconds_costs_only_resolution(hours, tmp_path):
    samples, original = hours
    path = tmp_path / "r"
    path.write_bytes(original.read_bytes())
    with closing(sqlite3.connect(path)) as database, database:
        dropped = "DELETE FROM events WHERE span_s = 1 AND rolled_into AND start_s < 7200"
        assert database.execute(dropped).rowcount > 100
        database.execute("INSERT INTO horizons VALUES (1, 7200)")
    assert synthetic.folded(path) == oracle.folded(samples)
    assert synthetic.folded(path, start_ns=610 * SECOND) == oracle.folded(
        samples, start_ns=600 * SECOND
    )
    with Recording.open(path) as recording:
        histogram = query.histogram(recording, Selection(), SECOND)
    assert histogram.weights.sum() == sum(sample.weight for sample in samples)


@pytest.mark.parametrize("seed", range(4))
def test_functions_count_recursion_once(tmp_path, seed):
    samples = oracle.random_samples(seed)
    own, total = Counter(), Counter()
    for sample in samples:
        frames = oracle.texts(sample)[1:]
        own.update(dict.fromkeys(frames[-1:], sample.weight))
        total.update(dict.fromkeys(frames, sample.weight))
    with Recording.open(synthetic.write(tmp_path / "r", samples)) as recording:
        tree = query.call_tree(recording, Selection(), identity=lambda label: label.text)
    found = {cost.label.text: (cost.self_weight, cost.total) for cost in tree.functions()}
    assert found == {name: (own[name], total[name]) for name in total}


def test_tree_layout(tmp_path):
    samples = [("main;b;c", 4), ("main;a", 2), ("main", 1), ("main;b", 8)]
    with Recording.open(synthetic.write(tmp_path / "r", samples)) as recording:
        tree = query.call_tree(recording, Selection())
    assert [tree.labels[n].function for n in tree.label] == ["all", "app", "main", "a", "b", "c"]
    assert tree.parent.tolist() == [0, 0, 1, 2, 2, 4]
    assert tree.total.tolist() == [15, 15, 15, 2, 12, 4]
    assert tree.lefts().tolist() == [0, 0, 0, 0, 2, 2]
    assert [label.function for label in tree.path(5)] == ["app", "main", "b", "c"]
    assert [list(tree.children(node)) for node in (0, 2, 3)] == [[1], [3, 4], []]


def test_deep_recursion(tmp_path):
    stacks = [["main", *["f"] * depth] for depth in (5000, 4999, 1)]
    path = synthetic.write(tmp_path / "r", [(stack, 1) for stack in stacks])
    assert synthetic.folded(path) == {";".join(["app", *stack]): 1 for stack in stacks}


def test_level_profile_is_the_sum_since_the_start(tmp_path):
    changes = [("kept", 100, 0.5), ("freed", 30, 1.5), ("freed", -30, 2.5), ("kept", 5, 3.5)]
    samples = [Sample(*change, profile="inuse_space") for change in changes]
    path = synthetic.write(tmp_path / "r", samples)
    assert synthetic.folded(path, profile="inuse_space") == {"app;kept": 105}
    middle = {"profile": "inuse_space", "start_ns": SECOND, "end_ns": 2 * SECOND}
    assert synthetic.folded(path, **middle) == {"app;kept": 100, "app;freed": 30}
    with Recording.open(path) as recording:
        levels = query.histogram(recording, Selection("inuse_space", start_ns=SECOND), SECOND)
    assert levels.weights.tolist() == [130, 100, 105]


def test_health(tmp_path):
    samples = [
        *[Sample("main;work", 10)] * 5,
        Sample(["main", Frame(None, "stripped")], 30),
        *[Sample("work", 10, ending=UnwindStatus.NO_UNWIND_INFO)] * 2,
        Sample(Unmeasured.LOST, 70),
    ]
    lost = [Readings(SECOND // 2, 0, {"lost.cpu": 3}), Readings(SECOND, 0, {"lost.cpu": 7})]
    with Recording.open(synthetic.write(tmp_path / "r", samples, extra=lost)) as recording:
        health = query.health(recording, Selection())
    assert health[:6] == (8, 6, {"no_unwind_info": 2}, 7, 170, 0.7)
    assert [(m.module.name, *m[1:]) for m in health.modules] == [
        ("app", 70, 0),
        ("stripped", 30, 30),
    ]


def test_threads_processes_lines_and_events(tmp_path):
    samples = [
        Sample([Frame("f", file="a.c", line=9)], 1, 0.25, pid=1, tid=2),
        Sample([Frame("f", file="a.c", line=3), "g"], 2, 1.002, pid=1, tid=3),
        Sample("g", 4, 0.1, pid=7),
    ]
    with Recording.open(synthetic.write(tmp_path / "r", samples)) as recording:
        threads = query.thread_totals(recording, Selection())
        processes = query.process_totals(recording, Selection())
        lines = query.call_tree(recording, Selection(lines=True)).functions()
        events = query.events(recording, Selection())
    assert [(total.thread.tid, total.weight) for total in threads] == [(7, 4), (3, 2), (2, 1)]
    assert [(total.process.pid, *total[1:]) for total in processes] == [(7, 4, 1), (1, 3, 2)]
    of_f = {cost.label.line: cost[1:] for cost in lines if cost.label.function == "f"}
    assert of_f == {3: (0, 2), 9: (1, 1)}
    assert events.times.tolist() == [100_000_000, 250_000_000, 1_002_000_000]
    assert events.weights.tolist() == [4, 1, 2]


def test_overlay_renames_in_memory_only(tmp_path):
    path = synthetic.write(tmp_path / "r", [([Frame(None, "lib", address=0x40)], 1)])
    with Recording.open(path) as recording:
        [(module, source)] = recording.modules()
        ids, addresses = recording.frames_of(module.id)
        assert (source, addresses.tolist()) == (NameSource.NONE, [0x40])
        recording.overlay(Names(module.id, NameSource.SYMTAB, ids, [[Symbol("a"), Symbol("b")]]))
        tree = query.call_tree(recording, Selection())
        assert [label.text for label in tree.path(3)] == ["app", "a", "b"]
        assert recording.modules() == [(module, NameSource.SYMTAB)]
    assert synthetic.folded(path) == {"app;lib+0x40": 1}


def test_facts_readings_and_armed_intervals(tmp_path):
    class Verdict(facts.Fact):
        kind = "verdict"
        word: str

    armed = Armed("malloc", 1, 0, SECOND, 5)
    extra = [
        Verdict("churn").record("site"),
        Verdict("growing").record("site"),
        Readings(1, 1, {"rss_bytes": 10, "broken": float("nan")}),
        Readings(2, 1, {"rss_bytes": 20, "other": 1}),
        armed,
    ]
    with Recording.open(synthetic.write(tmp_path / "r", [], extra=extra)) as recording:
        assert recording.facts(Verdict) == {"site": Verdict("growing")}
        assert [c.tolist() for c in recording.readings("rss_bytes", 1)] == [[1, 2], [10, 20]]
        assert recording.latest_readings(1) == {"rss_bytes": 20, "other": 1}
        assert (recording.armed("malloc"), recording.armed("free")) == ([armed], [])
        assert query.call_tree(recording, Selection()).total.tolist() == [0]
        assert query.health(recording, Selection()).named is None
