"""Restarts, retention and a full disk, on simulated time."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from ebpfprof.recording import query, store
from ebpfprof.recording.facts import Notice
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import needs, synthetic
from tests.synthetic import Sample
from tests.unit.system.stored_runs import SECOND, busy, count, truth

"""From opening the store to the start of a run's clock."""


def other_store(path):
    return synthetic.write(path, busy("other", 0, 30, 1), command="system")


@pytest.mark.parametrize(
    "harm", ["rm disk/store", "rm disk/store*", "rm -r disk", "rm disk/store*; touch disk/store"]
)
def test_a_deleted_store_frees_its_space_and_is_followed_by_a_new_one(run, tmp_path, harm):
    (disk := tmp_path / "disk").mkdir()
    path, told, later = disk / "store", [], busy("b", 0, 5, 1)
    with Recording(run(busy("first", 0, 5, 1), path=path).ended_at) as reader:

        def each(kept, second):
            if second == 70:
                reader.refresh()
                subprocess.run(harm, shell=True, cwd=tmp_path, check=True)
            assert kept.wants_new_run == (second > 70)

        run(busy("a", 10, 80, 1), path=path, each=each, warn=told.append)
        assert told == [f"{path} was deleted, so what it held is lost. A new store is started."]
        assert sum(file.stat().st_size for file in disk.iterdir()) == 0
        held = [os.path.realpath(fd) for fd in Path("/proc/self/fd").iterdir()]
        assert not [name for name in held if name.startswith(str(disk))]
        run(later, path=path)
        reader.refresh()
        assert query.health(reader, Selection()).samples == len(later)
    assert synthetic.folded(path) == truth(later)


@pytest.mark.parametrize("harm", ["rm disk/store-wal", "rm disk/store-shm", "mv other disk/store"])
def test_a_store_that_loses_its_log_or_its_name_is_written_afresh(run, tmp_path, harm):
    (disk := tmp_path / "disk").mkdir()
    path, other, told = disk / "store", other_store(tmp_path / "other").read_bytes(), []
    first, samples, last = busy("a", 0, 5, 1), busy("b", 10, 140, 1), busy("c", 200, 205, 1)
    run(first, path=path)
    with Recording.open(path) as reader:

        def each(_, second):
            if second == 75:
                subprocess.run(harm, shell=True, cwd=tmp_path, check=True)
            elif second == 76:
                reader.refresh()
                assert query.health(reader, Selection()).samples == 5 + 66
                with open(path, "rb") as file:
                    assert not store._try_lock(file.fileno())

        reader.close()  # a finished file stays open, which a live one does not
        assert not run(samples, path=path, each=each, warn=told.append).wants_new_run
    run(last, path=path)
    assert "Nothing is lost" in told[-1]
    assert synthetic.folded(path) == truth(first + samples + last)
    assert path.stat().st_mode & 0o777 == 0o600
    others = [file.read_bytes() for file in disk.iterdir() if file != path]
    assert others == [other] * harm.startswith("mv")


@pytest.mark.parametrize(
    ("harm", "said"),
    [
        ("mv store moved", "was moved to"),
        ("for end in '' -wal -shm; do mv store$end moved$end; done", "was moved to"),
        ("cp other store", "was overwritten"),
        (": > store", "was overwritten"),
    ],
)
def test_a_moved_or_overwritten_store_is_followed_by_a_new_one(run, tmp_path, harm, said):
    other, told = other_store(tmp_path / "other").read_bytes(), []
    samples, later = busy("a", 0, 80, 1), busy("b", 0, 5, 1)

    def each(kept, second):
        if second == 30:
            (tmp_path / "store").touch()
        elif second == 70:
            subprocess.run(harm, shell=True, cwd=tmp_path, check=True)
        assert kept.wants_new_run == (second > 70)

    run(samples, each=each, warn=told.append)
    run(later)
    [message] = told
    assert said in message
    assert synthetic.folded(tmp_path / "store") == truth(later)
    if "moved" in said:
        assert synthetic.folded(tmp_path / "moved") == truth(samples)
    else:
        [aside] = tmp_path.glob("store.*")
        assert aside.read_bytes() == (other if "cp" in harm else b"")


@pytest.mark.parametrize("room_for_rows", [10_000, 20])
def test_a_full_disk_is_waited_out(run, tmp_path, monkeypatch, room_for_rows):
    needs.root()
    monkeypatch.setattr(store, "MAX_UNWRITTEN_ROWS", room_for_rows)
    disk, told, samples = tmp_path / "disk", [], busy("a", 0, 300, 1, width=5)
    samples.insert(500, Sample("main;hold", 64, 100, "a", profile="inuse_space"))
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
            notices, recorded_s = recording.facts(Notice), recording.recorded_ns // SECOND
        assert synthetic.folded(disk / "store", profile="inuse_space") == {"a;main;hold": 64}
        assert count(disk / "store", "pragma_integrity_check WHERE integrity_check = 'ok'") == 1
    finally:
        subprocess.run(["umount", "--lazy", disk], check=True)
    assert "the disk is full" in told[0] and "written again" in told[-1]
    del samples[500]
    assert sum(found.values()) / recorded_s == 5 * 7
    if room_for_rows == 20:
        assert truth(s for s in samples if s.time >= 250) <= Counter(found) < truth(samples)
        assert "Nothing was kept" in str(notices)
    else:
        assert found == truth(samples) and not notices
