"""What a user must be told, and programs that probes could upset."""

import json
import os
import shutil
import signal
import subprocess

import pytest

from ebpfprof.capture.process import procfs
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.gc import absences
from tests.integration.gc.observing import (
    NO_BUDGET,
    Observed,
    assert_pauses_match,
    boehm,
    observe,
    ocaml,
)
from tests.integration.runtimes.interpreters import python, ruby
from tests.unit.system.host import wait_for

YOUNG = """
#include <gc.h>
#include <unistd.h>
int main(void)
{
    GC_disable();
    for (write(1, "\\n", 1); GC_MALLOC(100); usleep(10000)) {}
}
"""


def assert_unchanged(folder, command):
    plain = subprocess.run(list(map(str, command)), capture_output=True, text=True, check=True)
    observed = observe(folder, command)
    assert observed.own["result"] == json.loads(plain.stdout)["result"]
    return observed


def test_the_first_finding_names_the_generation_the_pause_and_the_line(tmp_path):
    """With default flags."""
    command = [python(11), "-S", PROGRAMS / "gc_service.py"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with absences.recorded() as absent, profiling.started(command, **pipes) as service:
        service.stdout.readline()
        with profiling.attached(tmp_path / "gc.prof", service.pid, flags=["--no-web"]) as profile:
            longest = int(service.communicate("\n")[0])
            profile.process.wait()
    full, first = profile.report["gc"][2], profile.report["findings"][0]["text"]
    pauses = {pause.ns: pause for pause in Observed(profile.path, absent=absent).pauses()}
    assert_pauses_match([pauses[full["max_pause_ns"]]], [longest], at_least=0)
    assert full["longest_trigger"]["line"] in (11, 15)
    assert "gc_service.py:1" in profile.stdout.partition("Longest of gen 2 (full)")[2]
    assert first.startswith("The longest GC pause") and "generation 2 (full)" in first
    assert f"gc_service.py:{full['longest_trigger']['line']}" in first
    said, unit = first.partition("took ")[2].partition(",")[0].split()
    scale = {"ms": 1e6, "s": 1e9}[unit]
    assert float(said) * scale == pytest.approx(full["max_pause_ns"], rel=0.01)


def test_a_heap_above_4_gb(tmp_path):
    observed = observe(tmp_path, [boehm(tmp_path), 1, 5])
    assert observed.heap["heap_bytes"] == observed.own["heap"] > 5 << 30
    assert "Heap: 5.37 GB at the end" in observed.stderr


def test_a_build_without_entry_points_is_not_observed(tmp_path):
    original, stripped = python(13), tmp_path / "python3"
    shutil.copy(original, stripped)
    subprocess.run([needs.tool("strip"), stripped], check=True)
    (tmp_path / "pyvenv.cfg").write_text(f"home = {original.parent}\n")
    observed = observe(tmp_path, [stripped, "-S", PROGRAMS / "gc_split.py", 2])
    assert sum(observed.own["counts"]) > 0
    (runtime,) = observed.report["runtimes"]
    assert not runtime["observed"]
    assert "not observed" in runtime["reason"]
    assert "install its debug symbols" in runtime["reason"]
    assert observed.report["gc"] == []
    assert "CPython: not observed" in observed.stderr
    assert "no collection" not in observed.stderr


def test_ocaml_effects_raising_finalisers_and_domains(tmp_path):
    observed = assert_unchanged(tmp_path, [ocaml(tmp_path, 5, "gc_effects.ml")])
    assert observed.own["result"][0] == 5
    assert observed.counts == observed.own["counts"]
    assert observed.heap["allocated_bytes"] == pytest.approx(observed.own["bytes"], rel=0.05)


@pytest.mark.parametrize("version", ["3.1", pytest.param("3.4", marks=pytest.mark.long)])
def test_ruby_fibers_and_raising_finalizers(tmp_path, version):
    command = [ruby(version), "--disable-gems", PROGRAMS / "gc_fibers.rb"]
    observed = assert_unchanged(tmp_path, command)
    assert observed.counts == observed.own["counts"]


@pytest.mark.parametrize("minor", [13, pytest.param(11, marks=pytest.mark.long)])
def test_python_finalizers_that_raise_and_collect(tmp_path, minor):
    observed = assert_unchanged(tmp_path, [python(minor), "-S", PROGRAMS / "gc_finalizers.py"])
    assert observed.counts == observed.own["counts"]
    assert [generation["pauses"] for generation in observed.report["gc"]] == observed.counts


def test_frequent_collections_are_windowed_and_the_total_still_holds(tmp_path):
    program, small_heap = ocaml(tmp_path, 4), {"OCAMLRUNPARAM": "s=4k"}
    rounds = round(20 * profiling.shortfall(2, [program, 20], env=small_heap))
    observed = observe(tmp_path, [program, rounds], ["--max-overhead", "3"], env=small_heap)
    minor = observed.report["gc"][0]
    assert 0 < minor["coverage"] < 0.9
    assert 0 < minor["count"] < observed.own["counts"][0]
    assert "gc: windowed" in observed.stderr
    assert "a longer pause may have been missed" in " ".join(observed.stderr.split())
    # The runtime's counter is read in windows only, so the last stretch may be missing.
    assert 0.5 < observed.heap["allocated_bytes"] / observed.own["bytes"] < 1.2


def bpftool(*words):
    return json.loads(subprocess.check_output([needs.tool("bpftool"), "--json", *map(str, words)]))


def maps_of(process, name):
    """Their ids."""
    # The profiler may close a descriptor between the listing and the read.
    folder = needs.file(f"/proc/{process.pid}/fdinfo")
    details = (procfs.read(process.pid, f"fdinfo/{path.name}") for path in folder.iterdir())
    own = {int(d.split("map_id:")[1].split()[0]) for d in details if "map_id:" in d}
    return own & {each["id"] for each in bpftool("map", "show") if each.get("name") == name}


@pytest.mark.long
def test_a_process_that_ends_between_collections_leaves_no_young_objects(tmp_path):
    (source := tmp_path / "young.c").write_text(YOUNG)
    with (
        profiling.started(["sleep", "600"]) as staying,
        profiling.started([boehm(tmp_path, source=source)], stdout=subprocess.PIPE) as target,
    ):
        target.stdout.readline()
        flags = ["--no-web", "--heap", "off", *NO_BUDGET]
        with profiling.attached(tmp_path / "gc", staying.pid, target.pid, flags=flags) as profile:
            ids = maps_of(profile.process, "nurseries")
            wait_for(lambda: any(bpftool("map", "dump", "id", each) for each in ids))
            target.kill()
            wait_for(lambda: not any(bpftool("map", "dump", "id", each) for each in ids))


@pytest.mark.parametrize(
    ("collected", "flags", "loads"),
    [(False, [], False), (True, ["--no-gc"], False), (True, [], True)],
)
def test_bpf_is_loaded_only_for_a_runtime(tmp_path, collected, flags, loads):
    script = "import gc,sys\nprint(flush=True)\nfor _ in sys.stdin: print(gc.collect(), flush=True)"
    command = [python(11), "-Sc", script] if collected else ["sh", "-c", "echo; exec cat"]
    flags = ["--no-web", "--heap", "off", "--max-overhead", "off", *flags]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "gc.prof", target.pid, flags=flags) as profile:
            assert bool(maps_of(profile.process, "gc_events")) == loads
            for _ in range(3):
                print(file=target.stdin, flush=True)
                target.stdout.readline()
    assert Observed(profile.path).counts == ([0, 0, 3] if loads else [])


def test_a_runtime_behind_a_script_is_seen_from_its_start(tmp_path):
    script = tmp_path / "start"
    script.write_text(f"#!/bin/sh\ncd {PROGRAMS}\nexec env A=1 {python(11)} -S gc_split.py 1\n")
    script.chmod(0o755)
    observed = observe(tmp_path, [script])
    assert observed.counts == observed.own["counts"]
    assert observed.report["gc"][0]["coverage"] == 1


def test_a_runtime_that_comes_unforeseen_says_what_was_missed(tmp_path):
    """The process has probes already, but for another runtime. Ruby waits for its own."""
    patched = r"File.read('/proc/self/smaps')[/r-xp[^\n]*libruby.*?Anonymous: +(\d)/m, 1] != '0'"
    script = f"sleep 0.01 until {patched}; sleep 0.5; GC.start"
    launcher = "import os, sys; os.execv(sys.argv[1], sys.argv[1:])"
    command = [python(11), "-Sc", launcher, ruby("3.1"), "--disable-gems", "-e", script]
    observed = observe(tmp_path, command)
    coverage = {each["runtime"]: each["coverage"] for each in observed.report["gc"]}
    assert 0 < coverage["ruby"] < coverage["cpython"] == 1
    assert "passed before it was probed" in " ".join(observed.stderr.split())


def test_a_process_that_ends_before_it_is_probed_is_not_observed(tmp_path):
    """The profiler is stopped for all of that child's life."""
    script = (
        "import gc, os, time; print(flush=True); input()\n"
        "if not os.fork(): gc.collect(); time.sleep(0.05); os._exit(0)\n"
        "print(os.wait()[0], flush=True); input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started([python(11), "-Sc", script], **pipes) as parent:
        parent.stdout.readline()
        flags = ["--no-web", "--heap", "off", *NO_BUDGET]
        with profiling.attached(tmp_path / "gc.prof", parent.pid, flags=flags) as profile:
            profile.process.send_signal(signal.SIGSTOP)
            os.waitid(os.P_PID, profile.process.pid, os.WSTOPPED)
            print(file=parent.stdin, flush=True)
            child = int(parent.stdout.readline())
            profile.process.send_signal(signal.SIGCONT)
    observed = {each["pid"]: each["observed"] for each in profile.report["runtimes"]}
    assert observed == {parent.pid: True, child: False}
    assert {each["pid"] for each in profile.report["gc"]} == {parent.pid}
    assert "ended before it could be probed" in " ".join(profile.stdout.split())
