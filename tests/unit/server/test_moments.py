"""A paused page asks with `until`, and must get the recording as it was then."""

from ebpfprof.recording.gc import GcSummary, Generation, Pause
from ebpfprof.recording.model import Progress
from ebpfprof.recording.writer import Writer
from tests import synthetic
from tests.synthetic import SECOND, Sample
from tests.unit.server.client import ask, serving

MS = 10**6


def collected(second):
    """The longest pause so far took as many milliseconds as there have been seconds."""
    ns, watched = second * MS, second * SECOND
    full = Generation("full", 1, ns, ns, [(ns, 1)], [Pause(watched - SECOND // 2, ns, 0)])
    return GcSummary(100, 1, "go", "Go", watched, watched, ns, [full]).record(1, "go")


def seconds_written(writer):
    samples = [Sample("early" if at < 2 else "late", SECOND, at + 0.5) for at in range(40)]
    for record in synthetic.records(samples, finished=False):
        if isinstance(record, Progress):
            writer.write(collected(record.time_ns // SECOND))
        writer.write(record)
        if isinstance(record, Progress):
            yield record.time_ns // SECOND


def test_a_moment_keeps_its_findings_while_its_page_polls(tmp_path):
    writer = Writer(tmp_path / "live")
    seconds = seconds_written(writer)
    assert [next(seconds), next(seconds)] == [1, 2]
    with serving(tmp_path / "live") as listener:
        ask(listener, "/api/summary")
        then = ask(listener, "/api/findings").json
        for _ in range(20):  # Another page stays live.
            now = next(seconds)
            assert ask(listener, "/api/summary").json["duration_s"] == now
            assert ask(listener, "/api/progress?shown=2").json["duration_s"] == now
        assert ask(listener, "/api/findings?until=2").json == then
        present = ask(listener, "/api/findings").json
        # One that nobody shows is forgotten. Its findings then say which time they cover.
        assert ask(listener, "/api/findings?until=3").json == present
        assert sum(ask(listener, "/api/stacks?until=3").json["self"]) == 3 * SECOND
    writer.close()
    for answer, function, pause in (then, "early", "2.00 ms"), (present, "late", "22.0 ms"):
        texts = " ".join(finding["text"] for finding in answer["findings"])
        assert f"is in {function}" in texts and f"took {pause}" in texts
