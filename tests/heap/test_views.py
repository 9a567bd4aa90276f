"""The heap in /metrics, in the contract's JSON, and in recordings that are damaged."""

import gzip

import pytest

from ebpfprof import heap_facts, report
from ebpfprof.recording.model import Fact
from ebpfprof.recording.reader import Recording
from tests import synthetic
from tests.heap import made_up
from tests.server.client import ask, serving
from tests.server.test_metrics import check_with_promtool, scrape


def test_metrics_hold_totals_and_verdicts_but_no_names(tmp_path):
    with serving(made_up.write(tmp_path / "r")) as listener:
        metrics = scrape(listener)
        assert "check_auth" not in ask(listener, "/metrics").text
        check_with_promtool(listener)
    assert metrics["ebpfprof_heap_allocations_total",] == 29000
    assert metrics["ebpfprof_heap_live_bytes",] == 29 * 6400
    assert metrics["ebpfprof_heap_leak_bytes_per_second",] == 6400
    assert metrics["ebpfprof_heap_sites", "growing"] == metrics["ebpfprof_heap_mode", "exact"] == 1


def test_the_contracts_json(tmp_path):
    with Recording.open(made_up.write(tmp_path / "r")) as recording:
        document = report.document(recording)
    assert (document["heap"]["allocator"], document["heap"]["mode"]) == ("glibc", "exact")
    found = [
        [leak[key] for key in ("verdict", "function", "file", "line")] for leak in document["leaks"]
    ]
    assert found == [
        ["growing", "check_auth", "src/svc.c", 14],
        ["churn", "parse", "src/svc.c", 40],
    ]


@pytest.mark.parametrize(("growth", "least"), [(7000, None), (640_000, 6400)])
def test_a_rate_that_rests_on_the_growth_of_the_process_says_so(tmp_path, growth, least):
    with Recording.open(made_up.write_windowed(tmp_path / "r", growth)) as recording:
        document = report.document(recording)
    leak = document["leaks"][0]
    assert (leak["verdict"], leak["function"]) == ("growing", "check_auth")
    assert leak["bytes_per_second"] == pytest.approx(growth)
    assert leak["least_bytes_per_second"] == least
    [finding] = [found["text"] for found in document["findings"] if "leaking" in found["text"]]
    for warning in ("up to about", "windows saw 6.40 KB/s", "if other memory grows"):
        assert (warning in finding) == bool(least)


@pytest.mark.parametrize(("samples", "words"), [(6, "Very roughly"), (6000, "At least")])
def test_a_few_samples_are_no_lower_bound(tmp_path, samples, words):
    path = made_up.write_windowed(tmp_path / "r", 0, samples=samples, distortion=0.5)
    text = synthetic.ebpfprof("report", path)[1]
    table = synthetic.ebpfprof("report", path, "--table", "callers")[1]
    assert f"HEAP   {words}" in text
    for shown in (text, table):
        assert ("lower bounds" in " ".join(shown.split())) == (words == "At least")


@pytest.mark.parametrize("format_name", ["svg", "speedscope", "pprof"])
def test_exports_state_the_mode(tmp_path, format_name):
    data = synthetic.export(made_up.write(tmp_path / "r"), format_name, profile="alloc_space")
    assert b"heap: glibc, exact" in (gzip.decompress(data) if format_name == "pprof" else data)


@pytest.mark.parametrize(
    "details", [{"sizes": "none"}, {"sizes": [[5, 7, 1, 1]]}, {"stacks": [10**9]}, {"stacks": [-1]}]
)
def test_damaged_facts_are_left_out(tmp_path, details):
    extra = [Fact(heap_facts.SUMMARY, "1", {}), Fact(heap_facts.DETAILS, "1", details)]
    samples = [synthetic.Sample("main;f;malloc", 64, profile="alloc_space")]
    with Recording.open(synthetic.write(tmp_path / "r", samples, extra=extra)) as recording:
        assert [leak["verdict"] for leak in report.document(recording)["leaks"]] == ["inconclusive"]
