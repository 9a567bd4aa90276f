"""Restarts, retention and a full disk, on simulated time."""

import errno
import json
from pathlib import Path

import pytest

from ebpfprof.common.errors import UserError
from ebpfprof.common.symbols import Symbol
from ebpfprof.recording import model, query, store
from ebpfprof.recording.facts import Birth, PoolCounts, ProcessPools, SwitchHistory
from ebpfprof.recording.gc import GcSummary, Generation, Pause
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.store import Store
from tests import synthetic
from tests.synthetic import Frame, Sample
from tests.unit.formats.pprof_reading import parse_pprof
from tests.unit.server.client import ask, serving
from tests.unit.system.host import metrics
from tests.unit.system.stored_runs import EPOCH, HOUR, SECOND, busy, count, truth

"""From opening the store to the start of a run's clock."""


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


def test_the_time_between_runs_is_in_no_average(run, tmp_path):
    path = tmp_path / "store"
    for start in 0, 100, 200:
        run([Sample("main", SECOND // 2, start + n) for n in range(10)])
    report = json.loads(synthetic.ebpfprof("report", path, "--json")[1])
    assert (report["started_unix_s"], report["duration_s"]) == (EPOCH / SECOND, 30)
    assert report["gaps"] == [{"start_s": 10, "end_s": 100}, {"start_s": 110, "end_s": 200}]
    assert [(p["pid"], p["cpu_ns"]) for p in report["processes"]] == [(100, 15 * SECOND)]
    header = synthetic.ebpfprof("report", path)[1]
    assert "0.50 cores" in header and "not recording for 180 s" in header
    ranges = ["--range-a", 0, 10, "--range-b", 5, 205, "--json"]
    compared = json.loads(synthetic.ebpfprof("diff", path, path, *ranges)[1])
    assert (compared["total_a"], compared["total_b"]) == (SECOND / 2, SECOND / 2)


def test_each_run_leaves_out_the_time_in_which_its_switches_were_off(run, tmp_path):
    for process, start, on in (1, 0, 2), (2, 100, 105):
        changes = [(on * SECOND, True), ((on + 3) * SECOND, False)]
        fact = SwitchHistory(process, "off_cpu", changes).record(process, "off_cpu")
        run([Sample("main", time=start + n, profile="offcpu") for n in range(10)], extra=[fact])
    with Recording.open(tmp_path / "store") as recording:
        gaps = [(start // SECOND, end // SECOND) for start, end in recording.gaps("offcpu")]
    assert gaps == [(0, 2), (5, 105), (108, 110)]


@pytest.mark.parametrize(
    ("default", "turns", "seconds"),
    [(False, [4, 6], 2), (False, [], 0), (True, [3], 3), (True, [0, 8], 2), (True, [], 10)],
)
def test_a_process_is_averaged_over_the_time_of_its_own_switch(tmp_path, default, turns, seconds):
    own = [(at * SECOND, default == bool(n % 2)) for n, at in enumerate(turns)]
    facts = [
        SwitchHistory(id, "off_cpu", changes).record(id, "off_cpu")
        for id, changes in ((1, own), (2, [(0, True)]))
        if changes
    ]
    run = model.Run(EPOCH, "system", ["cpu", "offcpu"], {"off_cpu": default}, {})
    samples = [Sample("main", pid=pid, profile="offcpu") for pid in (100, 200)]
    path = synthetic.write(tmp_path / "store", samples, duration=10, extra=[run, *facts])
    with Recording.open(path) as recording:
        assert recording.recorded_in(Selection("offcpu", (100,))) == seconds * SECOND
        assert recording.recorded_in(Selection("offcpu", threads=("100",))) == seconds * SECOND
        for whole in Selection("offcpu"), Selection("offcpu", (100, 200)), Selection("cpu", (100,)):
            assert recording.recorded_in(whole) == 10 * SECOND


def test_a_process_that_was_switched_on_in_one_run_is_averaged_over_that_time(run, tmp_path):
    for start, process, pids in (0, 1, (200, 100)), (100, 3, (100, 200)):
        changes = [((start + 2) * SECOND, True), ((start + 5) * SECOND, False)]
        fact = SwitchHistory(process, "off_cpu", changes).record(process, "off_cpu")
        times = range(start, start + 10)
        samples = [Sample("main", time=t, pid=p, profile="offcpu") for t in times for p in pids]
        run(samples, extra=[fact])
    with Recording.open(tmp_path / "store") as recording:
        gaps = recording.gaps_in(Selection("offcpu", (100,)))
    assert gaps == [(0, 102 * SECOND), (105 * SECOND, 110 * SECOND)]


def test_the_start_and_the_length_add_up_to_the_last_commit(run, tmp_path):
    for start in 0, 100:
        run([Sample("main", time=start + n) for n in range(10)])
    with serving(tmp_path / "store") as listener:
        found = metrics(listener.url)
    assert found["ebpfprof_start_time_seconds"] == EPOCH / SECOND
    assert found["ebpfprof_recorded_seconds_total"] == 110


def test_a_pool_is_listed_once_for_all_runs(run, tmp_path):
    for process, start in (1, 0), (2, 50):
        counts = {"allocs": 10, "frees": 4 * process, "resets": 0, "bytes": 80, "untracked": 0}
        live = {"live": 10 - 4 * process, "live_bytes": 80 - 32 * process}
        fact = ProcessPools(process, True, [PoolCounts("arena", "rows", 1, True, **counts, **live)])
        run([Sample("main", time=start)], extra=[fact.record(process)])
    [pool] = json.loads(synthetic.ebpfprof("report", tmp_path / "store", "--json")[1])["pools"]
    figures = [pool[key] for key in ("allocs", "frees", "bytes", "live", "live_bytes")]
    assert figures == [20, 12, 160, 2, 16]


def test_blocks_that_were_live_at_a_restart_are_not_freed(run, tmp_path):
    def blocks(second, count, profiles=("alloc", "inuse")):
        amounts = ("objects", count), ("space", 64 * count)
        return [
            Sample("main;keep;malloc", amount, second, profile=f"{profile}_{unit}")
            for profile in profiles
            for unit, amount in amounts
        ]

    run([*blocks(0, 10), *blocks(1, -3, ["inuse"])])
    run(blocks(50, 5))
    out = synthetic.ebpfprof("report", tmp_path / "store", "--json", "--table", "callers")[1]
    row = json.loads(out)["callers"][0]
    figures = [row[key] for key in ("alloc_calls", "free_calls", "live_blocks", "left_blocks")]
    assert (figures, row["free_bytes"], row["left_bytes"]) == ([15, 3, 5, 7], 3 * 64, 7 * 64)
    flags = ["--profile", "inuse_space", "--range-a", 0, 1, "--json"]
    out = synthetic.ebpfprof("diff", *[tmp_path / "store"] * 2, *flags)[1]
    assert "448 B stopped counting as live" in json.loads(out)["caveats"][0]


@pytest.mark.parametrize(
    ("born", "found"), [("boot 7", [(5, 900)]), ("next 7", [(3, 900), (2, 200)])]
)
def test_a_process_is_one_across_runs_unless_another_has_its_pid(run, tmp_path, born, found):
    def facts(process, birth, pauses, ns):
        longest = [Pause(0, ns, 0)]
        young = Generation("young", pauses, pauses * ns, pauses * ns, [(ns, pauses)], longest)
        summary = GcSummary(100, process, "go", "Go", SECOND, SECOND, pauses * ns, [young])
        yield summary.record(process, "go")
        yield Birth(process, birth).record(process)

    run([Sample("main")], extra=facts(1, "boot 7", 3, 900))
    run([Sample("main", time=50)], extra=facts(2, born, 2, 200))
    report = json.loads(synthetic.ebpfprof("report", tmp_path / "store", "--json")[1])
    assert [(row["count"], row["max_pause_ns"]) for row in report["gc"]] == found
    assert len(report["processes"]) == len(found)
    with serving(tmp_path / "store") as listener:
        buttons = [each["name"] for each in ask(listener, "/api/gc").json["processes"]]
    assert buttons == ["Go · 100", "Go · 100 (2)"][: len(found)]


def test_a_store_that_loses_its_log_and_has_no_room_for_a_copy_goes_on(run, tmp_path, monkeypatch):
    samples, later, told = busy("a", 0, 9, 1), busy("b", 20, 25, 1), []

    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space")

    def each(_, second):
        if second == 3:
            (tmp_path / "store-wal").unlink()
            monkeypatch.setattr(Path, "touch", full)

    assert run(samples, each=each, warn=told.append).wants_new_run
    run(later)
    [message] = told
    assert "cannot be written afresh: No space" in message
    assert synthetic.folded(tmp_path / "store") == truth(samples + later)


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
