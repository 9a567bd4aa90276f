"""What the unit and the integration tests of test_store.py share."""

import random
import sqlite3
from collections import Counter

import pytest
from msgspec.structs import replace

from ebpfprof.recording import model, store
from ebpfprof.recording.retention import Retention
from ebpfprof.recording.store import Store
from tests import synthetic
from tests.synthetic import Sample

SECOND, HOUR = 10**9, 3600
DEFAULTS = Retention()
EPOCH = 1_700_000_000 * SECOND
START_UP = SECOND // 3
"""From opening the store to the start of a run's clock."""


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Stores samples, timed from the first run's start, as a run that begins at the first one."""

    def run(samples, keep=DEFAULTS, path=tmp_path / "store", each=None, warn=pytest.fail, extra=()):
        now = EPOCH + int(samples[0].time) * SECOND
        monkeypatch.setattr(store.time, "time_ns", lambda: now - START_UP)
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
