"""Snapshots of CRuby's heap, against what ObjectSpace says."""

import json
from collections import Counter

import numpy as np
import pytest

from ebpfprof.common.snapshots import Fate, Role
from ebpfprof.runtimes.ruby.heap import layout
from ebpfprof.worker.snapshot.census import Census
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.targets import open_target
from tests import profiling
from tests.integration.runtimes.interpreters import RUBIES, ruby
from tests.integration.snapshots import taking

HOLDERS = {
    "Constant": "Shop::PENDING",
    "Global": "$cache",
    "ClassIvar": "Shop.@recent",
    "ClassVariable": "Shop.@@all",
    "Ivar": "Shop::SERVER.@pending",
    "WideIvar": "Shop::WIDE.@last",
    "ComplexIvar": "Shop::SHAPELESS.@items",
    "GenericIvar": "Shop::TAGGED.@tags",
    "Member": "Shop::PAIR.right",
    "Element": "Shop::BY_CUSTOMER[]",
    "Key": "Shop::BY_ORDER",
    "InSet": "Shop::SEEN.@hash",
    "Shifted": "Shop::SHIFTED",
    "Queued": "Shop::JOBS",
    "Extended": "Shop::EXTENDED",
    "TopLocal": "<main>.orders",
    "MainIvar": "main.@history",
    "Captured": "Shop::COUNTER.calls",
    "MethodCaptured": "Shop::Server#log.log",
    "FrameLocal": "serve().backlog",
    "FiberLocal": "Thread.current[]",
}


@pytest.fixture(scope="module", params=RUBIES)
def program(request):
    with taking.ready([ruby(request.param), taking.PROGRAMS / "holders.rb"]) as process:
        process.truth = json.loads(process.first_line)
        yield process


@pytest.fixture(scope="module")
def job_and_files(program):
    with taking.in_process(program.pid) as found:
        yield found


@pytest.fixture(scope="module")
def census(job_and_files):
    return Census(open_target(*job_and_files))


def held(holder, kind):
    return sum(each.objects for each in holder.types if each.name == f"Shop::{kind}")


def test_the_memory_command_names_holders_and_shows_no_data(program):
    found = taking.memory(program.pid)
    assert found["problems"] == []
    (heap,) = (each for each in found["heaps"] if each["managed"])
    assert heap["name"] == f"Ruby {program.truth['version']}"
    assert heap["allocated_objects"] == pytest.approx(program.truth["objects"], rel=0.01)
    assert taking.holder(found, "Shop::SERVER.@pending")["type"] == "Shop::Ivar"
    assert "secret" not in json.dumps(found)


def test_classes_agree_with_objectspace(program, census):
    counts, objects = Counter(), census.objects
    for number, count in enumerate(np.bincount(objects.types).tolist()):
        counts[objects.type_table[number].name] += count
    common = {name: count for name, count in program.truth["classes"].items() if count >= 1000}
    del common["Class"]  # ObjectSpace hides the singleton classes of most classes.
    assert {"String", "Shop::Constant"} <= set(common)
    assert {name: counts[name] for name in common} == pytest.approx(common, rel=0.05)


def test_the_programs_classes_are_told_from_rubys(census):
    roles = dict(census.objects.type_table)
    assert roles["Shop::Constant"] == Role.OWN
    assert roles["String"] == roles["Set"] == Role.BUILTIN
    assert roles["Array buffer"] == Role.PLUMBING


def test_each_kind_of_holder_has_its_objects(program, census):
    holders = {each.path: each for each in census.tree.holders}
    found = {kind: held(holders[path], kind) for kind, path in HOLDERS.items()}
    assert found == pytest.approx(dict.fromkeys(HOLDERS, program.truth["count"]), rel=0.02)


def test_stale_words_and_weak_tables_hold_nothing(program, census):
    holders, count = {each.path: each for each in census.tree.holders}, program.truth["count"]
    assert held(holders["Shop::POPPED"], "Popped") <= count // 2 + 1
    assert held(holders["Shop::DELETED"], "Deleted") <= count // 2 + 1
    (garbage,) = (each for each in census.tree.holders if each.fate == Fate.GARBAGE)
    found = [held(garbage, kind) for kind in ("Popped", "Deleted", "Weak")]
    assert found == pytest.approx([count / 2, count / 2, count], rel=0.05)


def test_an_unknown_version_is_refused(program, job_and_files, monkeypatch):
    monkeypatch.delitem(layout.LAYOUTS, program.truth["version"].rpartition(".")[0])
    job, files = job_and_files
    snapshot = job.run(files).snapshot
    assert [heap.managed for heap in snapshot.heaps] == [False]
    assert snapshot.lost_bytes is None
    assert any(f"it is Ruby {program.truth['version']}" in each for each in snapshot.problems)


def damaged(census, job_and_files, monkeypatch, seed):
    """A snapshot in which one word in 100 is wrong, in the first half of Ruby's pages."""
    (heap,) = (each for each in census.objects.heaps if each.managed)
    middle, copy = heap.addresses[len(heap.addresses) // 2], Memory._copy
    pool = np.append(np.random.default_rng(seed).choice(heap.addresses, 5), [-8, 1 << 31, 0x2007])

    def damaging(memory, data, address):
        copy(memory, data, address)
        if address % 8 == len(data) % 8 == 0:
            words = np.frombuffer(data, np.int64)
            at = address + 8 * np.arange(len(words))
            chosen = ((at // 8 + seed) % 101 == 0) & (at < middle) & heap.spans.holds(at)
            words[chosen] = pool[at[chosen] // 808 % len(pool)]

    monkeypatch.setattr(Memory, "_copy", damaging)
    job, files = job_and_files
    return job.run(files).snapshot


def test_a_damaged_heap_gives_a_partial_answer(census, job_and_files, monkeypatch):
    snapshot = damaged(census, job_and_files, monkeypatch, 0)
    assert snapshot.heaps
    assert not [each for each in snapshot.problems if "it is corrupt" in each]


@pytest.mark.long
@pytest.mark.parametrize("seed", range(1, 20))
def test_other_damage_does_no_harm(census, job_and_files, monkeypatch, seed):
    snapshot = damaged(census, job_and_files, monkeypatch, seed)
    assert not [each for each in snapshot.problems if "it is corrupt" in each]


@pytest.mark.long
@pytest.mark.parametrize("leaks", [True, False])
@pytest.mark.parametrize("version", RUBIES)
def test_exactly_the_leak_of_a_busy_service_is_growing(tmp_path, version, leaks):
    def leaked():
        service.stdin.write("\n")
        service.stdin.flush()
        return np.array(service.stdout.readline().split(), float)

    command = [ruby(version), taking.PROGRAMS / "service.rb", "leak" if leaks else "sound"]
    with taking.ready(command) as service:
        before = leaked()
        report = json.loads(
            profiling.ebpfprof("leaks", service.pid, "--json", "-o", tmp_path / "profile").stdout
        )
        seconds, size = leaked() - before
    growing = [each for each in report["leaks"] if each["verdict"] == "growing"]
    expected = [("<main>.server.@pending", "Shop::Order", "managed")] if leaks else []
    assert [(each["held_by"], each["type"], each["heap"]) for each in growing] == expected
    for each in growing:
        assert each["bytes_per_second"] == pytest.approx(size / seconds, rel=0.2)
