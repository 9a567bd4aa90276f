"""Each runtime against its own counters, in a program of an allocating and a computing function."""

import subprocess

import pytest

from tests import needs
from tests.gc.observing import PROGRAMS, assert_pauses_match, boehm, observe, ocaml, python, ruby

LONG = pytest.mark.long


def assert_blames(observed, allocate, compute, profiles=("gc_pause", "managed_space")):
    (runtime,) = observed.report["runtimes"]
    assert runtime["observed"], runtime
    assert {generation["coverage"] for generation in observed.report["gc"]} == {1.0}
    assert observed.counts == observed.own["counts"]
    for profile in profiles:
        assert observed.share_under(profile, allocate, compute) >= 0.9, profile


@pytest.mark.parametrize("version", [4, 5])
def test_ocaml(tmp_path, version):
    observed = observe(tmp_path, [ocaml(tmp_path, version), 20])
    assert_blames(observed, "Gc_split.allocate", "Gc_split.compute")
    total = observed.folded(profile="managed_space").total()
    assert total == observed.heap["allocated_bytes"] == pytest.approx(observed.own["bytes"], 0.02)
    assert observed.heap["heap_bytes"] == pytest.approx(observed.own["heap"], rel=0.25)
    assert observed.heap["allocated_objects"] is None
    assert sum(observed.pauses()) == sum(each["pause_ns"] for each in observed.report["gc"])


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
    observed = observe(tmp_path, [boehm(tmp_path, *flags), 30])
    assert_blames(observed, "allocate", "compute", ["managed_space", "managed_objects"])
    own = observed.own
    assert observed.heap["allocated_bytes"] == pytest.approx(own["bytes"], rel=0.05)
    assert observed.heap["allocated_objects"] == pytest.approx(300_000, rel=0.05)
    assert observed.heap["heap_bytes"] <= own["heap"]
    assert_pauses_match(observed.pauses(), own["pauses"])
    # The first two collections are part of starting up, and can be slow on a busy host.
    pauses = observed.folded(profile="gc_pause")
    later = {stack: ns for stack, ns in pauses.items() if "allocate" in stack or "compute" in stack}
    assert all("allocate" in stack for stack in later)
    assert sum(later.values()) >= sum(observed.pauses()[2:])
    assert observed.share_under("managed_space", "keep", "compute") == pytest.approx(0.25, abs=0.08)
    if flags:  # The static library looks marks up in another way.
        assert observed.report["survival"] == []
        return
    survived = {site["function"]: site["survived"] for site in observed.report["survival"]}
    assert survived["keep"] > 0.95
    assert survived["discard"] < 0.05
    assert "Survived their first collection" in observed.stderr


@pytest.mark.parametrize("version", ["3.1", "3.4"])
def test_ruby(tmp_path, version):
    command = [ruby(version), "--disable-gems", PROGRAMS / "gc_split.rb", 30]
    observed = observe(tmp_path, command)
    assert_blames(observed, "allocate", "compute", ["gc_pause", "managed_objects"])
    own = observed.own
    assert observed.heap["allocated_objects"] == pytest.approx(own["objects"], rel=0.05)
    assert observed.heap["heap_bytes"] == pytest.approx(own["heap"], rel=0.25)
    assert observed.share_under("managed_objects", "new Point", "compute") >= 0.9
    # Ruby counts CPU time, of which a pause cannot have less.
    assert sum(observed.pauses()) >= 0.8 * own["cpu_ns"]


@pytest.mark.parametrize("minor", [11, 14, *(pytest.param(m, marks=LONG) for m in (10, 12, 13))])
def test_cpython(tmp_path, minor):
    observed = observe(tmp_path, [python(minor), "-S", PROGRAMS / "gc_split.py", 14])
    assert_blames(observed, "allocate", "compute", ["gc_pause", "managed_space", "managed_objects"])
    logged = observed.own["pauses"]
    assert_pauses_match(observed.pauses()[-len(logged) :], logged)
    assert observed.share_under("managed_objects", "new Node", "compute") > 0.1
    assert observed.heap["heap_bytes"] is None
