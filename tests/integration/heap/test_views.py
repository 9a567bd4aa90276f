"""The heap in /metrics, in the contract's JSON, and in recordings that are damaged."""

import gzip
from xml.etree import ElementTree

from ebpfprof.output.report import Report
from ebpfprof.recording import heap_facts
from ebpfprof.recording.reader import Recording
from tests import synthetic
from tests.integration.server.test_metrics import check_with_promtool, scrape
from tests.unit.heap import made_up
from tests.unit.heap.estimates import estimated
from tests.unit.server.client import ask, serving


def test_metrics_hold_totals_and_verdicts_but_no_names(tmp_path):
    with serving(made_up.write(tmp_path / "r")) as listener:
        metrics = scrape(listener)
        assert "check_auth" not in ask(listener, "/metrics").text
        check_with_promtool(listener)
    assert metrics["ebpfprof_heap_allocations_total",] == 29000
    assert metrics["ebpfprof_heap_live_bytes",] == 29 * 6400
    assert metrics["ebpfprof_heap_leak_bytes_per_second",] == 6400
    assert metrics["ebpfprof_heap_sites", "growing"] == metrics["ebpfprof_heap_mode", "exact"] == 1


def views(path):
    svg = ElementTree.fromstring(synthetic.export(path, "svg", profile="alloc_space"))
    texts = [
        synthetic.ebpfprof("report", path)[1],
        synthetic.ebpfprof("report", path, "--table", "callers")[1],
        synthetic.ebpfprof("diff", path, path, "--profile", "alloc_space")[1],
        " ".join(svg.itertext()),  # Its notes are wrapped, with an element for each line.
        synthetic.export(path, "speedscope", profile="alloc_space").decode(),
        gzip.decompress(synthetic.export(path, "pprof", profile="alloc_space")).decode("latin-1"),
    ]
    return [" ".join(text.split()) for text in texts]


def test_every_view_gives_the_range_of_a_share_between_threads(tmp_path):
    margins = dict.fromkeys(("bytes", "blocks"), heap_facts.Margin(0.5, 4))
    summary = heap_facts.Summary("glibc", "windowed", samples=900, windows=40, margins=margins)
    samples = [
        synthetic.Sample(f"main;{name};malloc", weight, tid=tid, profile=profile)
        for name, tid, size in (("parse", 101, 8_000_000), ("render", 102, 2_000_000))
        for profile, weight in (("alloc_space", size), ("alloc_objects", 1000))
    ]
    path = synthetic.write(tmp_path / "r", samples, extra=[summary.record(1)])
    words = "parse has between 50% and 94%, render has between 5.9% and 50%"
    report, *others = views(path)
    assert "80% 50% to 94% 8.00 MB" in report and "20% 5.9% to 50% 2.00 MB" in report
    assert all(words in view for view in others)
    document = synthetic.ebpfprof("report", path, "--json")[1]
    assert "About 80% (between 50% and 94%) of the allocated bytes" in document
    with serving(path) as listener:
        assert words in ask(listener, "/api/memory").text


def test_the_range_in_a_workers_row_is_that_of_its_own_share(tmp_path):
    margins = dict.fromkeys(("bytes", "blocks"), heap_facts.Margin(0.5, 4))
    summary = heap_facts.Summary("glibc", "windowed", samples=900, windows=40, margins=margins)
    samples = [
        synthetic.Sample(f"main;{name};malloc", weight, pid=pid, tid=pid + tid, profile=profile)
        for pid in (100, 200)
        for name, tid, size in (("parse", 1, 8_000_000), ("render", 2, 2_000_000))
        for profile, weight in (("alloc_space", size), ("alloc_objects", 1000))
    ]
    path = synthetic.write(tmp_path / "r", samples, extra=[summary.record(1), summary.record(2)])
    report = " ".join(synthetic.ebpfprof("report", path)[1].split())
    assert report.count("40% 25% to 47% 8.00 MB") == 2


def test_every_view_gives_the_same_interval(tmp_path):
    path = estimated(tmp_path / "r")
    words = "estimates from 40 windows: between 928 KB and 7.42 MB were allocated in all"
    assert all(words in view and "lower bound" not in view for view in views(path))
    with Recording.open(path) as recording:
        heap = Report(recording).document()["heap"]
    assert not heap["lower_bound"] and heap["estimate"] == {
        "alloc_bytes": {"low": 928_000, "high": 7_424_000},
        "allocs": {"low": 14_500, "high": 116_000},
        "windows": 40,
        "rough_shares": [],
    }
    with serving(path) as listener:
        metrics = scrape(listener)
        check_with_promtool(listener)
    assert metrics["ebpfprof_heap_allocated_bytes_interval", "high"] == 7_424_000
    assert metrics["ebpfprof_heap_allocations_interval", "low"] == 14_500
    assert metrics["ebpfprof_heap_lower_bound",] == 0
