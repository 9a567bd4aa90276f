"""Each runtime against its own counters, in a program of an allocating and a computing function."""

import subprocess

import pytest

from tests import needs
from tests.conftest import PROGRAMS
from tests.integration.gc import ocaml_logs
from tests.integration.gc.observing import (
    assert_pauses_match,
    boehm,
    observe,
    observe_pauses,
    ocaml,
    ruby_extension,
)
from tests.integration.runtimes.interpreters import python, ruby

LONG = pytest.mark.long


def assert_blames(observed, allocate, compute, profiles=("managed_space",)):
    (runtime,) = observed.report["runtimes"]
    assert runtime["observed"], runtime
    assert {generation["coverage"] for generation in observed.report["gc"]} == {1.0}
    assert observed.counts == observed.own["counts"]
    assert observed.share_of_pauses(allocate) >= 0.9
    assert observed.share_of_pauses(compute) < 0.05
    for profile in profiles:
        assert observed.share_under(profile, allocate, compute) >= 0.9, profile


@pytest.mark.parametrize("version", [4, 5])
def test_ocaml(tmp_path, version):
    program = ocaml(tmp_path, version, flags=ocaml_logs.INSTRUMENTED if version == 4 else ())
    logging = {"env": ocaml_logs.ENVIRONMENT, "cwd": tmp_path}
    observed = observe_pauses(tmp_path, [program, 20], **logging)
    assert_blames(observed, "Gc_split.allocate", "Gc_split.compute")
    total = observed.folded(profile="managed_space").total()
    assert total == observed.heap["allocated_bytes"] == pytest.approx(observed.own["bytes"], 0.02)
    assert observed.heap["heap_bytes"] == pytest.approx(observed.own["heap"], rel=0.25)
    assert observed.heap["allocated_objects"] is None
    pauses = observed.pauses()
    assert sum(pause.ns for pause in pauses) == sum(g["pause_ns"] for g in observed.report["gc"])
    assert_pauses_match(pauses, ocaml_logs.pauses(tmp_path, version))


@pytest.mark.parametrize("version", [4, pytest.param(5, marks=LONG)])
def test_ocaml_compaction_and_a_stripped_program(tmp_path, version):
    program = ocaml(tmp_path, version)
    if version == 4:  # It still exports its runtime.
        subprocess.run([needs.tool("strip"), program], check=True)
    observed = observe(tmp_path, [program, 3, "compact"])
    assert observed.counts == observed.own["counts"]
    assert observed.counts[2] == 1
    assert observed.heap["heap_bytes"] >= observed.own["heap"]


@pytest.mark.parametrize("flags", [(), pytest.param(["-static"], marks=LONG)])
def test_boehm(tmp_path, flags):
    observed = observe_pauses(tmp_path, [boehm(tmp_path, *flags), 30])
    assert_blames(observed, "allocate", "compute", ["managed_space", "managed_objects"])
    own = observed.own
    assert observed.heap["allocated_bytes"] == pytest.approx(own["bytes"], rel=0.05)
    assert observed.heap["allocated_objects"] == pytest.approx(300_000, rel=0.05)
    assert observed.heap["heap_bytes"] <= own["heap"]
    assert_pauses_match(observed.pauses(), own["pauses"])
    assert observed.share_under("managed_space", "keep", "compute") == pytest.approx(0.25, abs=0.08)
    if flags:  # The static library looks marks up in another way.
        assert observed.report["survival"] == []
        return
    survived = {site["function"]: site["survived"] for site in observed.report["survival"]}
    assert survived["keep"] > 0.95
    assert survived["discard"] < 0.05
    assert "Survived their first collection" in observed.stderr


@pytest.mark.parametrize(
    ("version", "timed_rounds"), [("3.1", 1), ("3.4", 30), pytest.param("3.1", 15, marks=LONG)]
)
def test_ruby(tmp_path, version, timed_rounds):
    clock = ruby_extension(tmp_path, version, PROGRAMS / "gc_pauses.c")
    command = [ruby(version), "--disable-gems", PROGRAMS / "gc_split.rb", 30, clock, timed_rounds]
    observed = observe_pauses(tmp_path, command)
    assert_blames(observed, "allocate", "compute", ["managed_objects"])
    own = observed.own
    assert observed.heap["allocated_objects"] == pytest.approx(own["objects"], rel=0.05)
    assert observed.heap["heap_bytes"] == pytest.approx(own["heap"], rel=0.25)
    assert observed.share_under("managed_objects", "new Point", "compute") >= 0.9
    assert_pauses_match(observed.pauses()[-len(own["pauses"]) :], own["pauses"])


@pytest.mark.parametrize("minor", [11, 14, *(pytest.param(m, marks=LONG) for m in (10, 12, 13))])
def test_cpython(tmp_path, minor):
    observed = observe_pauses(tmp_path, [python(minor), "-S", PROGRAMS / "gc_split.py", 14])
    assert_blames(observed, "allocate", "compute", profiles=())
    logged = observed.own["pauses"]
    assert_pauses_match(observed.pauses()[-len(logged) :], logged)
    assert observed.heap["heap_bytes"] is None


THRESHOLD_CROSSED_BY_ANOTHER = """
kept = []
def grow(): kept.append([[], []])
def borrow(): return len([lambda: None for _ in range(100)])
for _ in range(20_000): grow(), borrow()
"""


@pytest.mark.parametrize("minor", [11, 14])
def test_cpython_does_not_blame_growth_on_the_code_that_crosses_the_threshold(tmp_path, minor):
    observed = observe(tmp_path, [python(minor), "-Sc", THRESHOLD_CROSSED_BY_ANOTHER])
    assert observed.share_of_pauses("borrow") > 0.8
    assert observed.heap["allocated_bytes"] is observed.heap["allocated_objects"] is None
    assert not observed.folded(profile="managed_space") + observed.folded(profile="managed_objects")
    assert "Pause time by trigger" in observed.stderr
    assert "By class" not in observed.stderr
