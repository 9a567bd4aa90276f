"""`--calls`, against the program's own account."""

import json
import subprocess

import pytest

from ebpfprof.analysis.results import Results
from ebpfprof.recording.reader import Recording
from ebpfprof.server.metrics.time import call_families
from tests import needs
from tests.profiling import CPU_ONLY, ebpfprof, run

ROUNDS = 120


@pytest.fixture(scope="module")
def profile(build, tmp_path_factory):
    flags = ["--heap", "exact", "--calls", "job::*"]
    return run(tmp_path_factory.mktemp("calls") / "timed", [build("timed.cc", "-pthread")], flags)


def rows(profile, name):
    return [row for row in profile.report["calls"] if row["function"] == name]


def total(profile, name, field="calls"):
    return sum(row[field] or 0 for row in rows(profile, f"job::{name}"))


def test_every_call_is_counted_in_its_thread(profile):
    for name in ("plain", "tail_call", "blind_tail_call", "allocating", "throwing", "switching"):
        by_thread = {row["thread"]: row["calls"] for row in rows(profile, f"job::{name}")}
        assert by_thread == {"rounds20": 20, "rounds40": 40, "rounds60": 60}, name
    assert total(profile, "recursive") == total(profile, "recursive", "timed") == 4 * ROUNDS


def test_times_lie_between_those_of_the_callee_and_the_caller(profile):
    """The two differ by the probes' cost, and by any wait for a CPU on the way in or out."""
    accounts = profile.stdout.splitlines()
    assert len(accounts) == 2
    for name, calls, inner, outer, longest in map(str.split, accounts):
        assert total(profile, name, "timed") == int(calls)
        assert 0.9 * int(inner) <= total(profile, name, "total_ns") <= int(outer)
        if name == "plain":
            seen = max(row["max_ns"] for row in rows(profile, "job::plain"))
            assert 0.99 * 40e6 <= seen <= int(longest)


def test_a_call_whose_end_is_not_seen_is_not_timed(profile):
    assert total(profile, "throwing", "timed") == ROUNDS // 2
    assert total(profile, "switching", "timed") == ROUNDS - 3
    assert [row["mean_ns"] for row in rows(profile, "job::blind_tail_call")] == [None] * 3
    assert any("job::blind_tail_call ended in a tail call" in n for n in profile.report["notices"])


def test_bytes_per_call_are_exact(profile):
    assert [row["bytes_per_call"] for row in rows(profile, "job::allocating")] == [1234] * 3
    assert [row["bytes_per_call"] for row in rows(profile, "job::plain")] == [0] * 3


def test_the_report_the_table_and_the_metrics_show_it(profile):
    assert "job::tail_call" in profile.stderr.partition("CALLS")[2]
    assert "rounds60" in ebpfprof("report", profile.path, "--table", "calls").stdout
    with Recording.open(profile.path) as recording:
        plain, named = (
            [s for f in call_families(Results(recording), most_names) for s in f.samples]
            for most_names in (0, 2)
        )
    assert {s.name: s.value for s in plain}["ebpfprof_calls_total"] == 10 * ROUNDS
    assert not any(sample.labels for sample in plain)
    assert len({s.labels["function"] for s in named if s.labels}) == 2


def test_a_tail_call_into_the_c_library_is_timed(tmp_path):
    source = "#include <unistd.h>\n__attribute__((noipa)) void nap(void) { usleep(20000); }\n"
    source += "int main(void) { nap(); nap(); }"
    compiler = [needs.tool("gcc"), "-O2", "-xc", "-", "-o", tmp_path / "nap"]
    subprocess.run(compiler, input=source, text=True, check=True)
    (row,) = run(tmp_path / "out", [tmp_path / "nap"], [*CPU_ONLY, "--calls", "nap"]).report[
        "calls"
    ]
    assert (row["calls"], row["timed"], row["bytes_per_call"]) == (2, 2, None)
    assert row["mean_ns"] > 19.9e6


def test_a_library_s_tail_call_is_timed_by_the_program_that_calls_it(tmp_path):
    library = "void nap(int (*sleep)(unsigned)) { sleep(20000); }"
    program = "#include <unistd.h>\nvoid nap(); int main(void) { nap(usleep); nap(usleep); }"
    for source, *output in (
        (library, "-shared", "-o", tmp_path / "libnap.so"),
        (program, "-xnone", tmp_path / "libnap.so", "-o", tmp_path / "nap"),
    ):
        compiler = [needs.tool("gcc"), "-O2", "-xc", "-", *output]
        subprocess.run(compiler, input=source, text=True, check=True)
    profile = run(tmp_path / "out", [tmp_path / "nap"], [*CPU_ONLY, "--calls", "nap"])
    (row,) = profile.report["calls"]
    assert (row["calls"], row["timed"]) == (2, 2) and row["mean_ns"] > 19.9e6
    assert not any("tail call" in notice for notice in profile.report["notices"])


def test_a_pattern_without_a_match_is_explained(tmp_path):
    profile = run(tmp_path / "none", ["true"], [*CPU_ONLY, "--calls", "no_such_*"])
    assert "No function matched --calls no_such_*" in profile.stderr
    table = ebpfprof("report", profile.path, "--table", "calls", "--json")
    assert json.loads(table.stdout)["calls"] == []
