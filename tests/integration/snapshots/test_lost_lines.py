"""The lines that make the objects whose references an extension does not release."""

import contextlib

import pytest

from ebpfprof.capture.collectors.lines.lost import LostSuspect
from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.kernel.bpf import Bpf
from tests import needs, profiling
from tests.integration.snapshots.taking import PROGRAMS, in_process, ready
from tests.integration.snapshots.test_lines import Stepped, command


def program(runtime, *arguments):
    return [command(runtime)[0], PROGRAMS / "lost_lines.py", *arguments]


@pytest.mark.parametrize("runtime", ["python311", "python314"])
def test_only_the_births_of_lost_objects_are_found(runtime):
    """The lost objects take the slots that the churn and the cache have had."""
    needs.root()
    suspect = LostSuspect("str")
    with (
        contextlib.closing(Bpf(lean=True)) as bpf,
        ready(program(runtime, 10, 1, 100, "distinct", "steps")) as process,
        in_process(process.pid) as (job, files),
    ):
        watch = bpf.load("watch")
        ring = RingReader(watch, "watch_hits", "watch_hit")
        stepped = Stepped(process, (watch, ring), job, files)
        stepped.ask(suspect.inquiry(0))
        window = stepped.open(stepped.ask(suspect.inquiry(0)).watchpoints, None)
        spans = stepped.handle(155)
        window.receive(ring.take())
        window.read_contents()
        times = stepped.close(window)["time"]
        suspect.add(window)
        stepped.handle(4000)
        assert stepped.ask(suspect.inquiry(2**62)).kept == []
        (kept,) = stepped.ask(suspect.inquiry(2**62)).kept
    inside = (times[kept, None] > spans[:, 0]) & (times[kept, None] < spans[:, 1])
    assert inside.any(axis=1).all()
    # A birth is not seen if it takes a new pool.
    assert inside.any(axis=0).sum() >= len(spans) / 2


@pytest.mark.long
@pytest.mark.parametrize("arguments", ["50 1 3000", "50 47 5", "50 13 5", "200 31 3"])
def test_a_cache_of_objects_that_look_the_same_is_not_blamed(arguments, tmp_path):
    needs.root()
    with ready(program("python311", *arguments.split(), "alike")) as target:
        profiling.ebpfprof("leaks", target.pid, "--no-web", "-o", tmp_path / "profile")
    leaks = profiling.Profile(tmp_path / "profile").report["leaks"]
    (leak,) = (each for each in leaks if each["verdict"] == "growing")
    assert (leak["type"], leak["reachable"]) == ("str", False)
    assert leak["function"] in ("lose", None)
