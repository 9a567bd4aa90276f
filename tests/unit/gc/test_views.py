"""The report and the metrics, on figures that are known."""

import json

import pytest

from ebpfprof.analysis import pauses
from ebpfprof.analysis.results import Results
from ebpfprof.output.dashboard.documents.gc import collections
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server.metrics import gc
from tests import synthetic
from tests.unit.gc import staged


def test_the_report(tmp_path):
    report = json.loads(synthetic.ebpfprof("report", staged.write(tmp_path / "r"), "--json")[1])
    assert report["findings"][0]["text"] == (
        "The longest GC pause of CPython 3.11 took 238 ms, in generation 1 (full), triggered in"
        " build_tree app.py:8, called from serve app.py:30."
    )
    full = report["gc"][1]
    assert (full["count"], full["max_pause_ns"], full["p99_pause_ns"]) == (2, 238e6, 238e6)
    assert full["p50_pause_ns"] == pytest.approx(90e6, rel=0.025)
    assert full["wall_share"] == pytest.approx(0.0328)


@pytest.mark.parametrize(("title", "total"), [("Made", 70_000), ("Net growth in containers", 0)])
def test_an_older_recordings_blame_for_growth_is_not_shown(tmp_path, title, total):
    path = staged.write(tmp_path / "r", allocation=title)
    report = synthetic.ebpfprof("report", path)[1]
    assert (title in report) == ("By class: 100% cell" in report) == bool(total)
    with Recording.open(path) as recording:
        (process,) = collections(recording, Selection(), {}).processes
    assert process.allocation.total == total
    assert sum(synthetic.folded(path, profile="managed_objects").values()) == 70_000


def test_the_metrics(tmp_path):
    with Recording.open(staged.write(tmp_path / "r")) as recording:
        values = {
            (sample.name.removeprefix("ebpfprof_"), *sample.labels.values()): sample.value
            for family in gc.gc_families(Results(recording))
            for sample in family.samples
        }
    assert values["gc_pause_seconds_bucket", "cpython", "0", "0.0005"] == 0
    assert values["gc_pause_seconds_bucket", "cpython", "0", "0.001"] == 100
    assert values["gc_pause_seconds_bucket", "cpython", "1", "0.1"] == 1
    assert values["gc_pause_seconds_sum", "cpython", "1"] == 0.328
    assert values["gc_collections_total", "cpython", "1"] == 2
    assert values["managed_heap_bytes", "cpython"] == 6 << 30
    assert values["managed_allocated_objects_total", "cpython"] == 70_000
    assert ("managed_live_bytes", "cpython") not in values


def test_every_pause_counts_for_a_line(tmp_path):
    with Recording.open(staged.write(tmp_path / "r")) as recording:
        lines, _, total = pauses.heaviest(recording, "gc_pause", 100)
    weights = {label.location: weight / staged.MS for label, weight in lines.items()}
    assert weights == {
        "build_tree app.py:8": 238,
        "parse app.py:20": 100,
        "build_tree app.py:9": 90,
    }
    assert total == 428 * staged.MS


@pytest.mark.parametrize(
    ("path", "own"),
    [
        ([Label("Shop.render", "shop"), Label("Stdlib.List.map", "shop")], ["Shop.render"]),
        ([Label("main", "ruby"), Label("gc_start", "libruby.so.3.4.8")], []),
        ([Label("node::Start", "node"), Label("v8::internal::Heap::Collect", "node")], []),
        ([Label("_start", "a"), Label("major_collection_slice", "a")], []),
        ([Label("_start_job", "a"), Label("copy_slice", "a")], ["copy_slice", "_start_job"]),
        ([Label("main.serve", "node", file="/src/serve.go")], ["main.serve"]),
        (
            [Label("sweep", kind="managed"), Label("start", "", "managed", "<internal:gc>")],
            ["sweep"],
        ),
    ],
)
def test_no_frame_of_a_runtime_is_taken_for_the_programs(path, own):
    assert [label.function for label in pauses.program_frames(path)] == own
