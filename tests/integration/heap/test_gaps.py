"""What a budget keeps the probes from seeing is owned up to."""

import pytest

from ebpfprof.analysis.coverage import armed_share
from ebpfprof.recording.reader import Recording
from tests import profiling
from tests.integration.heap import programs

STINGY = ["--no-gc", "--max-overhead", "0.001"]


def test_a_target_that_never_earns_a_window(build, tmp_path):
    with programs.waiting([programs.built(build, "heap_ledger.c"), 10**12, "mix"]) as target:
        programs.go(target)
        flags = ["--no-web", *STINGY, "-o", tmp_path / "r"]
        text = profiling.ebpfprof("attach", target.pid, "-d", 1, *flags).stdout
    assert "too little CPU for --max-overhead" in text and "HEAP" not in text


STALLED = """
from ebpfprof.capture.collectors.heap.collector import HeapCollector
from ebpfprof.capture.session.startup import Startup
Startup.may_sample = True
"""
STALLS = {
    "tables": "Startup.after_tables = lambda s, i, _: s._held_back.update(dict.fromkeys(i)) or []",
    "search": "HeapCollector.search = lambda *_: None",
}


@pytest.mark.parametrize("stall", STALLS)
def test_a_run_that_ends_before_its_probes_are_set(build, tmp_path, stall):
    env = programs.patched(tmp_path, STALLED + STALLS[stall])
    with programs.waiting([programs.built(build, "heap_ledger.c"), 1, "mix"]) as target:
        flags = [*programs.EXACT, "-o", tmp_path / "r"]
        text = profiling.ebpfprof("attach", target.pid, "-d", 1, *flags, env=env).stdout
    text = " ".join(text.split())
    assert "no allocator probed" in text and "probes for heap were not yet set" in text


def test_time_for_which_the_budget_bought_no_window(tmp_path):
    script = "my @kept; while ((times)[0] < 2) { @kept = map { 'x' x 200 } 1 .. 100 }"
    text = profiling.run(tmp_path / "r", ["perl", "-e", script], STINGY).stderr
    assert "The heap was not watched in the last" in text
    with Recording.open(tmp_path / "r") as recording:
        assert max(armed_share(recording, "heap").values()) < 0.1


def test_children_that_end_before_they_are_probed(tmp_path):
    script = "for n in 1 2 3 4 5 6; do sleep 0.25; done"
    profile = profiling.run(tmp_path / "r", ["sh", "-c", script], programs.QUIET)
    assert any("ended within half a second" in notice for notice in profile.report["notices"])
