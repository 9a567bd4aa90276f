"""Snapshots of the BEAM, against what erlang:memory, process_info and ets:info say."""

import json
import os
from collections import Counter

import numpy as np
import pytest

from ebpfprof.common.snapshots import NO_HOLDER
from ebpfprof.runtimes.erlang.heap import layout
from ebpfprof.worker.snapshot.memory import Memory
from tests import profiling
from tests.integration.gc.churn import erlang
from tests.integration.snapshots import taking

RELEASES = (25, 27)


@pytest.fixture(scope="module", params=RELEASES)
def program(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("erlang")
    command = erlang(folder, request.param, "main", source=taking.PROGRAMS / "owners.erl")
    with taking.ready(command) as process:
        process.release, process.truth = str(request.param), json.loads(process.first_line)
        yield process


@pytest.fixture(scope="module")
def take(program):
    with taking.in_process(program.pid) as (job, files):
        yield lambda: job.run(files).snapshot


@pytest.fixture(scope="module")
def snapshot(take):
    return take()


def by_type(holders):
    found = Counter()
    for each in (each for holder in holders for each in holder.types):
        found[each.name] += each.bytes
    return found


def test_the_memory_command_names_owners_and_shows_no_data(program):
    found = taking.memory(program.pid)
    assert f"Erlang/OTP {program.release}" in [heap["name"] for heap in found["heaps"]]
    assert taking.holder(found, "process slow: mailbox")["objects"] == 10000
    assert taking.holder(found, "process blobs")["type"] == "binary"
    assert "secret" not in json.dumps(found)


def test_processes_and_tables_agree_with_the_vm(program, snapshot):
    truth = {path: size for path, size in program.truth.items() if " " in path}
    holders = {each.path: each for each in snapshot.holders}
    found = {path: holders[path].bytes - by_type([holders[path]])["binary"] for path in truth}
    assert found == pytest.approx(truth, rel=0.05)


def test_binaries_are_counted_once_for_their_holders(program, snapshot):
    truth = {
        "process blobs": 2000 * 20000,
        "process mailed": 1000 * 3000,
        "ETS table files": 20000 * 524,
        "ETS table sorted": 20000 * 224,
    }
    holders = {each.path: each.bytes for each in snapshot.holders}
    assert {path: holders[f"{path}: binaries"] for path in truth} == pytest.approx(truth, rel=0.05)
    total = by_type(each for each in snapshot.holders if each.parent == NO_HOLDER)["binary"]
    assert total == pytest.approx(program.truth["binary"], rel=0.05)


def test_an_estimate_says_that_it_is_one(snapshot):
    (problem,) = snapshot.problems
    assert "process swamped is in part an estimate" in problem


def test_another_layout_is_refused(program, take, monkeypatch):
    (other,) = (each for name, each in layout.LAYOUTS.items() if name != program.release)
    monkeypatch.setitem(layout.LAYOUTS, program.release, other)
    snapshot = take()
    assert not any(heap.managed for heap in snapshot.heaps)
    assert any("the layout of this build's processes is unknown" in p for p in snapshot.problems)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9))]
)
def test_damaged_memory_gives_a_partial_answer(take, monkeypatch, seed):
    """One word in 300 of the anonymous mappings is a wrong number, or points near itself."""
    copy = Memory._copy

    def damaging(memory, data, address):
        copy(memory, data, address)
        region = memory.region_at(address)
        if address % 8 == len(data) % 8 == 0 and region and not region.path and len(data) > 64:
            words = np.frombuffer(data, np.int64)
            at = address + 8 * np.arange(len(words))
            wrong = np.choose(at // 8 % 4, [at, at - 16, -8, 1 << 40])
            chosen = ((at // 8 + seed) % 307 == 0) & (words != 0)
            words[chosen] = wrong[chosen]

    monkeypatch.setattr(Memory, "_copy", damaging)
    snapshot = take()
    assert any(heap.managed for heap in snapshot.heaps), snapshot.problems


@pytest.mark.long
@pytest.mark.parametrize(
    ("where", "holder", "kind"),
    [
        ("mailbox", "process archive: mailbox", "message"),
        ("heap", "process archive: heap", "process"),
        ("table", "ETS table audit", "ETS object"),
        ("binaries", "process archive: binaries", "binary"),
        ("nowhere", None, None),
    ],
)
@pytest.mark.parametrize("release", RELEASES)
def test_exactly_the_leak_of_a_busy_service_is_growing(tmp_path, release, where, holder, kind):
    command = erlang(tmp_path, release, "main", where, source=taking.PROGRAMS / "busy.erl")
    with taking.ready(command, env=os.environ | {"ERL_FLAGS": "+S 1 +sbwt none"}) as service:
        before = leaked(service)
        report = json.loads(
            profiling.ebpfprof("leaks", service.pid, "--json", "-o", tmp_path / "profile").stdout
        )
        seconds, size = leaked(service) - before
    growing = [each for each in report["leaks"] if each["verdict"] == "growing"]
    expected = [(holder, kind)] if holder else []
    assert [(each["held_by"], each["type"]) for each in growing] == expected
    for each in growing:
        assert each["bytes_per_second"] == pytest.approx(size / seconds, rel=0.2)


def leaked(service):
    service.stdin.write("\n")
    service.stdin.flush()
    return np.array(service.stdout.readline().split(), float)
