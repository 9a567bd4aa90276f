"""Restarts, retention and a full disk, on simulated time."""

import random
import sqlite3
import subprocess
from collections import Counter

import pytest
from msgspec.structs import replace

from ebpfprof.errors import UserError
from ebpfprof.recording import model, query, store
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.store import Store
from ebpfprof.symbols import Symbol
from tests import needs, synthetic
from tests.formats.pprof_reading import parse_pprof
from tests.server.client import ask, serving
from tests.synthetic import Frame, Sample

SECOND, HOUR = 10**9, 3600
DEFAULTS = Retention()
EPOCH = 1_700_000_000 * SECOND


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Stores samples, timed from the first run's start, as a run that begins at the first one."""

    def run(samples, keep=DEFAULTS, path=tmp_path / "store", each=None, warn=pytest.fail, extra=()):
        now = EPOCH + int(samples[0].time) * SECOND
        monkeypatch.setattr(store.time, "time_ns", lambda: now)
        kept = Store(path, keep, warn)
        kept.make_room()
        processes, threads = kept.resume.last_process, kept.resume.last_thread
        for record in synthetic.records(samples, command="system", extra=extra):
            match record:
                case model.Run():
                    record = replace(record, started_unix_ns=now)
                case model.Process():
                    record = replace(record, id=record.id + processes)
                case model.Thread():
                    ids = {"id": record.id + threads, "process": record.process + processes}
                    record = replace(record, **ids)
                case model.Events():
                    record = replace(record, threads=record.threads + threads)
            kept.write(record)
            if each and isinstance(record, model.Progress):
                each(kept, record.time_ns // SECOND)
        kept.close()
        return kept

    return run


def busy(name, start, end, step=20, width=1):
    chance = random.Random(start)
    return [
        Sample(f"main;{name}{chance.randrange(9)};f{chance.randrange(5 * width**2)}", 7, t, name)
        for t in range(start, end, step)
        for _ in range(width)
    ]


def truth(samples):
    found = Counter()
    for sample in samples:
        found[f"{sample.process};{sample.stack}"] += sample.weight
    return found


def count(path, rows):
    with sqlite3.connect(path) as database:
        return database.execute(f"SELECT count(*) FROM {rows}").fetchone()[0]


def test_a_restart_goes_on_in_the_same_file(run, tmp_path):
    first, second = busy("a", 0, 90, 1), busy("b", 100, 200, 1)
    run([*first, Sample("main;hold", 64, 89, "a", profile="inuse_space")])
    run(second)
    path = tmp_path / "store"
    assert synthetic.folded(path) == truth(first + second)
    assert synthetic.folded(path, start_ns=95 * SECOND) == truth(second)
    assert synthetic.folded(path, profile="inuse_space", end_ns=90 * SECOND) == {"a;main;hold": 64}
    assert synthetic.folded(path, profile="inuse_space") == {}
    with Recording.open(path) as recording:
        assert (recording.run.started_unix_ns, recording.recorded_ns) == (EPOCH, 190 * SECOND)
        assert [p.name for p in recording.processes.values() if p.end_ns is None] == ["b"]
        assert query.health(recording.latest_run(), Selection()).samples == len(second)


def test_a_report_counts_the_losses_of_every_run_and_not_the_time_between(run, tmp_path):
    for start, lost in (0, 5), (1000, 2):
        faults = [Sample("main", 1000, start + n, profile="page_faults") for n in range(10)]
        readings = [model.Readings((start + n) * SECOND, 0, {"lost.cpu": n}) for n in (1, lost)]
        run(faults, extra=readings)

    report = synthetic.ebpfprof("report", tmp_path / "store")[1]
    assert "0 samples, 7 lost" in report
    assert "20,000 page faults, 1,000 a second" in report
    with Recording.open(tmp_path / "store") as recording:
        assert query.health(recording.latest_run(), Selection()).lost == 2


def test_detail_is_rolled_up_while_a_reader_follows_and_counters_never_fall(run, tmp_path):
    path, samples, seen = tmp_path / "store", busy("b", 600, 4 * HOUR), []
    run(busy("a", 0, 500))
    with serving(path) as listener:

        def scrape(_, second):
            if second % 460 == 0:
                text = ask(listener, "/metrics").text
                seen.append((second, float(text.split("\nebpfprof_samples_total ")[1].split()[0])))

        run(samples, Retention(seconds_for=600, minutes_for=HOUR), each=scrape)
        followed = ask(listener, "/export/folded").text
    assert len(seen) > 20
    assert all(total == sum(s.time < second for s in samples) for second, total in seen)
    assert followed == synthetic.export(path, "folded").decode()
    assert synthetic.folded(path) == truth(busy("a", 0, 500) + samples)
    assert count(path, "events WHERE span_s = 1") < 40
    assert count(path, "events WHERE span_s = 60") <= 120
    assert count(path, "stacks") < 70


def test_old_data_goes_with_its_stacks_and_names(run, tmp_path):
    path, keep = tmp_path / "store", Retention(age=2 * HOUR)
    old, kept = busy("old", 0, HOUR // 2, 60), busy("kept", HOUR, 4 * HOUR + 120, 60)
    run(old, keep)
    held = Sample("main;hold", 64, HOUR, "kept", profile="inuse_space")
    assert run([held, *kept], keep).wants_new_run
    with Recording.open(path) as reader:
        new = busy("new", 5 * HOUR, 5 * HOUR + 200)
        assert not run(new, keep).wants_new_run
        reader.refresh()
        assert not [text for text in reader.frames.strings if text.startswith("old")]
        assert {process.name for process in reader.processes.values()} == {"kept", "new"}
        assert reader.recorded_ns == (HOUR + 61 + 181) * SECOND
    assert synthetic.folded(path) == truth([s for s in kept if s.time >= 3 * HOUR] + new)
    live = synthetic.folded(path, profile="inuse_space", end_ns=4 * HOUR * SECOND)
    assert live == {"kept;main;hold": 64}
    assert synthetic.folded(path, profile="inuse_space") == {}


def test_start_lines_and_full_names_outlast_the_deletion_of_old_data(run, tmp_path):
    generic = Symbol("f[...]", "a.go", 12, start_line=10, full_name="f[go.shape.int]")
    kept = Sample([Frame("main", inlined=(generic,))], time=3 * HOUR)
    for samples in busy("old", 0, 60), [kept, *busy("kept", 3 * HOUR, 3 * HOUR + 200)]:
        run(samples)
    run(busy("new", 4 * HOUR, 4 * HOUR + 1), Retention(age=2 * HOUR))
    profile = parse_pprof(synthetic.export(tmp_path / "store", "pprof"))
    start_lines = {profile.string_table[f.name]: f.start_line for f in profile.function}
    assert start_lines["f[go.shape.int]"] == 10 and "old" not in str(start_lines)


def test_the_size_is_kept_by_deleting_the_oldest(run, tmp_path):
    path, keep = tmp_path / "store", Retention(size=150_000)
    runs = [busy(f"r{n}", n * 600, n * 600 + 500, step=30, width=100) for n in range(4)]
    assert run(runs[0], Retention(size=50_000), tmp_path / "small").wants_new_run
    for samples in runs:
        run(samples, keep)
    last = busy("last", 4000, 4001)
    run(last, keep)
    assert path.stat().st_size <= keep.size
    with Recording.open(path) as recording:
        first = query.events(recording, Selection()).times[0] // SECOND
    assert 0 < first <= runs[-1][-1].time
    everything = [sample for samples in (*runs, last) for sample in samples]
    assert synthetic.folded(path) == truth(s for s in everything if s.time >= first)


@pytest.mark.parametrize("room_for_rows", [10_000, 20])
def test_a_full_disk_is_waited_out(run, tmp_path, monkeypatch, room_for_rows):
    needs.root()
    monkeypatch.setattr(store, "MAX_UNWRITTEN_ROWS", room_for_rows)
    disk, told, samples = tmp_path / "disk", [], busy("a", 0, 300, 1, width=5)
    disk.mkdir()

    def fill(_, second):
        if second == 2:
            subprocess.run(f"cat /dev/zero > {disk}/filler 2> /dev/null", shell=True)
        elif second == 250:
            assert synthetic.folded(disk / "store")
            (disk / "filler").unlink()

    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "none", disk], check=True)
    try:
        run(samples, path=disk / "store", each=fill, warn=told.append)
        found = synthetic.folded(disk / "store")
        with Recording.open(disk / "store") as recording:
            notices = recording.facts("notice")
        assert count(disk / "store", "pragma_integrity_check WHERE integrity_check = 'ok'") == 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert "the disk is full" in told[0] and "written again" in told[-1]
    if room_for_rows == 20:
        assert truth(s for s in samples if s.time >= 250) <= Counter(found) < truth(samples)
        assert "Nothing was kept" in str(notices)
    else:
        assert found == truth(samples) and not notices


def test_files_that_are_not_ours_to_go_on_with(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_LOCK_WAIT_S", 0)
    attached = synthetic.write(tmp_path / "attached", [("main", 1)])
    (notes := tmp_path / "notes").write_text("not a recording" * 100)
    held = Store(tmp_path / "held", Retention(), print)
    for path, cause in (attached, "not recorded by"), (notes, "not an ebpfprof recording"):
        before = path.read_bytes()
        with pytest.raises(UserError, match=cause):
            Store(path, Retention(), print)
        assert path.read_bytes() == before
    with pytest.raises(UserError, match="Another"):
        Store(tmp_path / "held", Retention(), print, force=True)
    held.close()
