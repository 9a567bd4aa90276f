"""The numbers of threads in a recording that grows."""

import contextlib

from ebpfprof.recording import series
from ebpfprof.recording.model import Progress, Readings
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.server.client import ask, serving


def test_an_update_reads_only_the_new_counts(tmp_path, monkeypatch):
    read, points = [], series.points

    def counted(*arguments):
        found = points(*arguments)
        read.extend(found[1] if found else ())
        return found

    def grow(start, counts):
        for at, count in enumerate(counts, start):
            writer.write(Readings(at * SECOND, 1, {"threads": count}))
        writer.write(Progress((start + len(counts)) * SECOND))

    def threads(query):
        return ask(listener, f"/api/processes?{query}").json["processes"][0]["threads"]

    monkeypatch.setattr(series, "points", counted)
    with contextlib.closing(Writer(tmp_path / "live")) as writer:
        for record in synthetic.records([Sample("main")], finished=False):
            writer.write(record)
        grow(1, [4] * 50 + [9] + [5] * 48)
        with serving(tmp_path / "live") as listener:
            assert threads("most=1") == [9]
            read.clear()
            grow(100, [5, 12, 3])
            assert threads("most=1") == [12]
            assert threads("most=1&from=60&to=101") == [5]
            assert threads("") == [4, 9, 5, 12, 3]
    assert read == [5, 12, 3]
