"""The file's life: made, read while written, abandoned, damaged."""

import os
import random
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from ebpfprof.common.errors import UserError
from ebpfprof.output.report import Report
from ebpfprof.recording import blocks, query
from ebpfprof.recording.interning import KeyTable
from ebpfprof.recording.model import Events, Progress, Stacks
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.recording import oracle


def change(path, sql, *parameters):
    with closing(sqlite3.connect(path)) as database, database:
        database.execute(sql, parameters)


def refusal(path):
    with pytest.raises(UserError) as caught:
        synthetic.folded(path)
    return caught.value.cause


def test_it_may_be_moved_as_soon_as_it_exists(tmp_path):
    with closing(Writer(tmp_path / "made")) as writer:
        (tmp_path / "made").rename(tmp_path / "moved")
        for record in synthetic.records([("a", 1, 0.5), ("b", 2, 2.5)]):
            writer.write(record)
    assert synthetic.folded(tmp_path / "moved") == {"app;a": 1, "app;b": 2}
    assert os.listdir(tmp_path) == ["moved"]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_deleted_recording_is_not_lost_and_takes_no_other_files_name(tmp_path, replaced):
    path, told = tmp_path / "r", []
    *early, last = synthetic.records([("a", 1, 0.5), ("b", 2, 2.5)])
    with closing(Writer(path, told.append)) as writer:
        for record in early:
            writer.write(record)
        path.unlink()
        if replaced:
            path.write_text("another's")
        writer.write(last)
    assert synthetic.folded(writer.ended_at) == {"app;a": 1, "app;b": 2}
    assert str(writer.ended_at) in told[0]
    assert set(tmp_path.iterdir()) == {path, writer.ended_at}
    assert path.read_text() == "another's" if replaced else writer.ended_at == path


@pytest.fixture
def saved(tmp_path):
    return synthetic.write(tmp_path / "r", [("main;work", 5)])


def test_a_finished_recording_is_one_private_file(saved):
    assert synthetic.folded(saved) == {"app;main;work": 5}
    assert os.listdir(saved.parent) == ["r"]
    assert saved.stat().st_mode & 0o777 == 0o600


def test_nothing_is_overwritten_by_mistake(saved, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for path, force, cause in [
        (saved, False, "already exists"),
        (tmp_path, True, "is a folder"),
        (tmp_path / "pipe", True, "not a regular file"),
        (tmp_path / "no" / "r", False, "does not exist"),
    ]:
        with pytest.raises(UserError, match=cause):
            Writer(path, force=force)
    assert synthetic.folded(saved) == {"app;main;work": 5}


def test_force_replaces_a_file_only_once_the_run_has_begun(saved):
    before = saved.read_bytes()
    run, *rest = synthetic.records([("other", 1)])
    writer = Writer(saved, force=True)
    writer.write(run)
    writer.discard()
    assert (saved.read_bytes(), os.listdir(saved.parent)) == (before, ["r"])

    writer = Writer(saved, force=True)
    for record in (run, *rest):
        writer.write(record)
    writer.close()
    assert (synthetic.folded(saved), os.listdir(saved.parent)) == ({"app;other": 1}, ["r"])


def test_a_live_reader_sees_the_state_of_its_last_refresh(tmp_path):
    samples = oracle.random_samples(3, 120, seconds=200)
    writer, written, seen = Writer(tmp_path / "r"), 0, 0
    with Recording.open(tmp_path / "r") as recording:
        for index, record in enumerate(synthetic.records(samples)):
            writer.write(record)
            written += int(record.weights.sum()) if isinstance(record, Events) else 0
            if isinstance(record, Progress):
                if index % 3 == 0 or record.finished:
                    assert recording.refresh()
                    seen = written
                assert query.call_tree(recording, Selection()).total[0] == seen
        assert not recording.refresh()
        writer.close()
        assert os.listdir(tmp_path) == ["r"]
        assert query.call_tree(recording, Selection()).total[0] == written


def test_a_key_means_what_it_meant_when_its_event_was_written(tmp_path):
    def event(key, weight):
        columns = zip((0, 1, key, weight), (np.int64, np.uint32, np.uint64, np.int64), strict=True)
        return Events("cpu", *(np.array([value], kind) for value, kind in columns))

    one, key = np.ones(1, np.uint32), np.array([(1 << 64) - 1], np.uint64)
    a, b = (Stacks(key, np.zeros(1, np.uint8), one, one * frame) for frame in (1, 2))
    extra = [event(key[0], 1), a, event(key[0], 10), b, event(key[0], 100), event(77, 1000)]
    path = synthetic.write(tmp_path / "r", [("a", 0), ("b", 0)], extra=extra)
    assert synthetic.folded(path) == {"app;[lost]": 1001, "app;a": 10, "app;b": 100}


def test_key_table_numbers_keys_like_a_dictionary():
    rng, table, expected = np.random.default_rng(0), KeyTable(), {}
    for _ in range(20):
        keys = rng.integers(0, 20_000, 3000).astype(np.uint64) << np.uint64(49)
        assert table.find(keys).tolist() == [expected.get(key, 0) for key in keys.tolist()]
        numbers, _ = table.add(keys)
        assert numbers.tolist() == [
            expected.setdefault(k, len(expected) + 1) for k in keys.tolist()
        ]


def test_files_that_are_no_recording(tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "text").write_text("main;work 5\n" * 100)
    os.mkfifo(tmp_path / "pipe")
    change(tmp_path / "other.db", "CREATE TABLE t (x)")
    for name in ("empty", "text", "pipe", "other.db", "."):
        assert refusal(tmp_path / name).endswith("is not an ebpfprof recording.")
    assert refusal(tmp_path / "missing").endswith("does not exist.")


def test_a_newer_version(saved):
    change(saved, "PRAGMA user_version = 2")
    assert "from a newer ebpfprof" in refusal(saved)


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        ("stacks", [[0], [1]]),
        ("stacks", [[1 << 20], [1]]),
        ("stacks", [[1] * 70_000, [1] * 70_000]),
        ("frames", [[1 << 40], [1], [1]]),
        ("frames", [[1, 1], [1], [1]]),
        ("names", [[1], [1], [1], [1], [999], [0], [0], [1]]),
        ("names", [[1], [9], [], [], [], [], [], []]),
        ("events", [[0], [1], [9999], [1], [1]]),
        ("events", [[0]]),
    ],
)
def test_blocks_that_point_nowhere(saved, table, columns):
    block = blocks.pack_columns(*(np.array(column, np.int64) for column in columns))
    change(saved, f"UPDATE {table} SET data = ?", block)
    assert "is damaged" in refusal(saved)


def test_a_view_cannot_stand_in_for_a_table(saved):
    endless = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x FROM n) SELECT x serial FROM n"
    change(saved, "DROP TABLE events")
    change(saved, f"CREATE VIEW events AS {endless}")
    assert "is damaged" in refusal(saved)


def test_random_damage_never_gives_a_traceback(tmp_path):
    samples = [*oracle.random_samples(0, 40), Sample("late", 1, 100)]
    whole = synthetic.write(tmp_path / "whole", samples, duration=101).read_bytes()
    rng, refused = random.Random(0), 0
    used = [at for at, byte in enumerate(whole) if byte]
    for attempt in range(150):
        damaged = bytearray(whole if attempt % 10 else whole[: rng.randrange(len(whole))])
        for at in rng.sample(used, 2):
            damaged[at : at + 1] = rng.randbytes(1)
        (path := tmp_path / "damaged").write_bytes(damaged)
        try:
            with Recording.open(path) as recording:
                Report(recording).document()
                query.histogram(recording, Selection(end_ns=200 * SECOND), SECOND)
        except UserError:
            refused += 1
    assert refused > 75
