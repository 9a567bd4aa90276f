"""The heap in /metrics, in the contract's JSON, and in recordings that are damaged."""

import gzip
import math
from xml.etree import ElementTree

import pytest

from ebpfprof.output.report import Report
from ebpfprof.recording import heap_facts
from ebpfprof.recording.reader import Recording
from tests import synthetic
from tests.unit.heap import made_up
from tests.unit.heap.estimates import estimated


def test_the_contracts_json(tmp_path):
    with Recording.open(made_up.write(tmp_path / "r")) as recording:
        document = Report(recording).document()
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
        document = Report(recording).document()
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


def test_one_window_gives_a_wide_interval_and_says_so(tmp_path):
    path = estimated(tmp_path / "r", low=1, high=1, chance=1, windows=1)
    text = " ".join(synthetic.ebpfprof("report", path)[1].split())
    assert "estimates from only 1 window: between 152 KB and 22.6 MB" in text


@pytest.mark.parametrize(
    ("growth", "low", "rate"),
    [
        (70_000, 0.5, 70_000),
        (10**8, 0.5, 3 * 4 * 64_000),
        (15_000, 1, None),
        (15_000, 0.5, 15_000),
        (5000, 0.001, None),
    ],
)
def test_a_leaks_rate_stays_within_what_the_windows_allow(tmp_path, growth, low, rate):
    """They saw 64,000 bytes a second stay, which too little growth refutes."""
    with Recording.open(estimated(tmp_path / "r", growth, low)) as recording:
        leak = Report(recording).document()["leaks"][0]
    assert (leak["verdict"] == "growing") == bool(rate)
    assert math.isclose(leak["bytes_per_second"] or 0, rate or 0, rel_tol=0.01)


def test_probes_that_stood_back_give_no_verdict(tmp_path):
    path = made_up.write_windowed(tmp_path / "r", 7000, missed_ns=2 * 10**9)
    with Recording.open(path) as recording:
        document = Report(recording).document()
    assert {leak["verdict"] for leak in document["leaks"]} == {"inconclusive"}
    assert any("stood back for 2" in notice for notice in document["notices"])


@pytest.mark.parametrize("format_name", ["svg", "speedscope", "pprof"])
def test_exports_state_the_mode(tmp_path, format_name):
    data = synthetic.export(made_up.write(tmp_path / "r"), format_name, profile="alloc_space")
    assert b"heap: glibc, exact" in (gzip.decompress(data) if format_name == "pprof" else data)


@pytest.mark.parametrize("format_name", ["svg", "speedscope", "pprof"])
def test_an_export_of_one_process_does_not_state_the_heap_of_another(tmp_path, format_name):
    data = synthetic.export(
        estimated(tmp_path / "r"), format_name, profile="alloc_space", pids=(7,)
    )
    assert b"heap: glibc" not in (gzip.decompress(data) if format_name == "pprof" else data)


def test_a_long_note_is_wrapped_above_the_flame_graph(tmp_path):
    svg = ElementTree.XML(synthetic.export(estimated(tmp_path / "r"), "svg", profile="alloc_space"))
    notes = [note for note in svg.findall("{*}text[@class='note']") if note.get("x") == "12"]
    assert len(notes) > 1
    assert "were allocated in all" in " ".join(note.text for note in notes)
    assert int(notes[-1].get("y")) < min(int(box.get("y")) for box in svg.findall("{*}g/{*}rect"))


@pytest.mark.parametrize(
    "details", [{"sizes": "none"}, {"sizes": [[5, 7, 1, 1]]}, {"stacks": [10**9]}, {"stacks": [-1]}]
)
def test_damaged_facts_are_left_out(tmp_path, details):
    extra = [heap_facts.Summary().record(1), synthetic.raw_fact("heap.details", "1", details)]
    samples = [synthetic.Sample("main;f;malloc", 64, profile="alloc_space")]
    with Recording.open(synthetic.write(tmp_path / "r", samples, extra=extra)) as recording:
        assert [leak["verdict"] for leak in Report(recording).document()["leaks"]] == [
            "inconclusive"
        ]
        assert recording.damaged_facts() == ["heap.details"]
