"""The Python half of the shared cases in tests/vectors/."""

from urllib.parse import urlencode

import numpy as np
import pytest

from ebpfprof.analysis import noise
from ebpfprof.analysis.sample_pool import Part
from ebpfprof.common import text
from ebpfprof.output.dashboard.parameters import selection_of
from ebpfprof.output.formats import svg
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.model import ModuleKind
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.runs import without_gaps
from tests import synthetic, vectors
from tests.unit.server.client import ask, serving

UNITS, FRAMES, NOISE, QUERIES, DIFF = map(
    vectors.load, ["units", "frames", "noise", "queries", "diff"]
)


def close_to(value):
    if isinstance(value, dict):
        return {key: close_to(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(close_to, value))
    return pytest.approx(value, rel=1e-6) if isinstance(value, float) else value


def part(slices, variance):
    return Part(np.array(slices, float), variance)


def test_numbers():
    for case in UNITS["quantity"]:
        assert text.quantity(case["value"], case["unit"]) == case["text"], case
    for case in UNITS["percent"]:
        assert text.percent(case["share"]) == case["text"], case
    for case in UNITS["counted"]:
        assert text.counted(case["count"], case["noun"]) == case["text"], case


def test_frame_kinds():
    assert {case["kind"] for case in FRAMES if case["is_code"]} == set(ModuleKind)
    for case in FRAMES:
        label = Label("f", kind=case["kind"])
        assert (label.text, label.is_code) == (case["text"], case["is_code"])
        if case["hues"]:
            assert case["hues"][0] <= svg.COLOURS[label.kind][0] <= case["hues"][1]
        else:
            assert label.kind not in svg.COLOURS


def test_significance():
    for case in NOISE["threshold"]:
        assert noise.threshold(*case["arguments"]) == close_to(case["result"])
    for case in NOISE["evidence"]:
        assert noise.evidence(*case["arguments"]) == close_to(case["result"])
    for case in NOISE["smallest_visible"]:
        assert noise.smallest_visible(*case["arguments"]) == close_to(case["result"])
    for case in NOISE["deviations"]:
        own, rest = ([part(**side) for side in case[key]] for key in ("own", "rest"))
        found = noise.deviations(own, rest, case["evidence"], kernel=case["kernel"])
        assert found == close_to(case["result"]), case["name"]
    for case in NOISE["beyond_drift"]:
        a, b = (part(**side) for side in case["sides"])
        assert noise.beyond_drift(a, b, *case["arguments"]) == case["result"], case


@pytest.fixture(scope="module")
def queried(tmp_path_factory):
    path = vectors.write_recording(tmp_path_factory.mktemp("vectors") / "r", QUERIES["samples"])
    with serving(path) as listener, Recording.open(path) as recording:
        yield listener, recording


@pytest.mark.parametrize("case", QUERIES["cases"], ids=lambda case: case["name"])
def test_filters_and_trees(queried, case):
    listener, recording = queried
    selection = selection_of(recording, {key: str(value) for key, value in case["query"].items()})
    assert synthetic.folded(recording.path, **selection._asdict()) == case["stacks"]
    costs = query.call_tree(recording, selection).functions()
    found = {cost.label.function: [cost.self_weight, cost.total] for cost in costs}
    assert found == case["functions"]
    parameters = urlencode(case["query"] | {"bucket": QUERIES["bucket"]})
    assert ask(listener, f"/api/timeline?{parameters}").json["weights"] == case["timeline"]
    threads = ask(listener, f"/api/threads?{parameters}").json["threads"]
    assert [[thread["tid"], thread["weight"]] for thread in threads] == case["threads"]


def test_the_diff_search(tmp_path):
    with serving(vectors.write_recording(tmp_path / "r", DIFF["samples"])) as listener:
        for case in DIFF["cases"]:
            answer = ask(listener, f"/api/diff?{urlencode(case['query'])}").json
            verdict = {key: answer["verdict"][key] for key in case["verdict"]}
            assert verdict == close_to(case["verdict"]), case["name"]
            assert answer["remarks"] == case["remarks"], case["name"]


def test_locations_and_gaps():
    for case in vectors.load("locations"):
        label = Label(case["function"], file=case["file"], line=case["line"])
        assert label.location == case["text"]
    for case in vectors.load("gaps"):
        assert without_gaps(case["gaps"], *case["range"]) == case["seconds"]


def parts_like(expected, answer):
    """The answer without the keys that the case does not mention."""
    if isinstance(expected, dict):
        return {key: parts_like(each, answer[key]) for key, each in expected.items()}
    if isinstance(expected, list) and len(expected) == len(answer):
        return list(map(parts_like, expected, answer))
    return answer


@pytest.mark.parametrize("case", vectors.load("ranges"), ids=lambda case: case["name"])
def test_collections_and_growth_in_a_range(tmp_path, case):
    with serving(vectors.RANGE_RECORDINGS[case["recording"]](tmp_path / "r")) as listener:
        answer = ask(listener, f"/api/{case['document']}?{urlencode(case['query'])}").json
    assert parts_like(case["answer"], answer) == case["answer"]
