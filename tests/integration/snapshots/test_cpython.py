"""Snapshots of CPython, against its own figures."""

import contextlib
import json

import numpy as np
import pytest

from ebpfprof.common.snapshots import Fate, Role
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.native import glibc
from tests import profiling
from tests.integration.runtimes import interpreters
from tests.integration.snapshots import taking

COUNT = 1000
MIXER = 0x9E3779B97F4A7C15
HELD = {
    "shop.orders.PENDING": "InGlobal",
    "shop.SETTINGS": "InPackage",
    "__main__.Server.registry": "InClass",
    "__main__.server.pending": "InAttribute",
    "__main__.materialised.sessions": "InInstanceDict",
    "__main__.materialised[]": "UnderData",
    "__main__.slotted.second": "InSlot",
    "__main__.closure.<closure>.seen": "InClosure",
    "__main__.with_default.<defaults>.memo": "InDefault",
    "__main__.unbounded.<lru_cache>": "InCache",
    "__main__.bounded.<lru_cache>": "InBoundedCache",
    "__main__.QUEUE": "InDeque",
    "__main__.SET": "InSet",
    "__main__.TUPLE": "InTuple",
    "__main__.ORDERED": "InOrdered",
    "__main__.LOCAL.buffer": "InThreadLocal",
    "__main__.generator.<locals>.batch": "InGenerator",
    "__main__.consume.<locals>.backlog": "InTask",
    "__main__.main.<locals>.batch": "InFrame",
    "__main__.TEXTS": "str",
}


@contextlib.contextmanager
def holding(minor, **environment):
    """Yields the program's own figures, and a function that takes a snapshot."""
    command = [interpreters.python(minor), "-S", taking.PROGRAMS / "python_holders.py"]
    with (
        taking.ready(command, env={"PYTHONHASHSEED": "0", **environment}) as process,
        taking.in_process(process.pid) as (job, files),
    ):
        yield json.loads(process.first_line), lambda: job.run(files).snapshot


def counts(holder):
    return {each.name: each.objects for each in holder.types}


def with_fate(snapshot, fate):
    return next(each for each in snapshot.holders if each.fate == fate)


def assert_held(snapshot, expected):
    """A stale word in a native block may give a few objects to another holder."""
    holders = {each.path: each for each in snapshot.holders}
    for path, kind in expected.items():
        assert counts(holders[path])[kind] == pytest.approx(COUNT, rel=0.05), path


@pytest.fixture(scope="module", params=[*interpreters.PYTHONS, "malloc"])
def taken(request):
    how = (11, "malloc") if request.param == "malloc" else (request.param, "pymalloc")
    with holding(how[0], PYTHONMALLOC=how[1]) as (truth, take):
        take()
        return truth, take()


@pytest.fixture(scope="module")
def take():
    with holding(11) as (_, take):
        yield take


def test_each_way_of_holding_is_named(taken):
    _, snapshot = taken
    assert not snapshot.problems
    assert_held(snapshot, HELD)


def test_keys_and_data_are_not_in_names(taken):
    assert not [each.path for each in taken[1].holders if "secret" in each.path]


def test_the_counts_are_the_interpreters_own(taken):
    truth, snapshot = taken
    (heap,) = (each for each in snapshot.heaps if each.managed)
    if truth["blocks"]:  # Only pymalloc counts them.
        assert heap.allocated_objects == pytest.approx(truth["blocks"], rel=0.05)
    found = {each.name: each for each in snapshot.types}
    # The collector stops tracking the dicts and tuples that cannot be in a cycle.
    tracked = {name for name, count in truth["types"].items() if count > 200} - {"dict", "tuple"}
    tracked.remove("Cycle")
    assert {"function", "type", "InGlobal"} <= tracked & found.keys()
    for name in tracked & found.keys():
        assert found[name].objects == pytest.approx(truth["types"][name], rel=0.05), name
    roles = [found[name].role for name in ("dict keys", "str", "InGlobal")]
    assert roles == [Role.PLUMBING, Role.BUILTIN, Role.OWN]


def test_a_leaked_reference_is_lost_and_a_cycle_is_garbage(taken):
    lost, garbage = (counts(with_fate(taken[1], fate)) for fate in (Fate.LOST, Fate.GARBAGE))
    assert lost["Leaked"] == pytest.approx(COUNT, rel=0.05) and "Cycle" not in lost
    assert garbage["Cycle"] == pytest.approx(COUNT, rel=0.05)


def test_without_the_native_heap_containers_are_still_found(take, monkeypatch):
    monkeypatch.setattr(glibc, "read_heaps", lambda target: [])
    snapshot = take()
    assert [each.managed for each in snapshot.heaps] == [True]
    assert_held(snapshot, {path: kind for path, kind in HELD.items() if kind != "str"})


def test_a_debugging_allocator_is_refused():
    with holding(11, PYTHONMALLOC="debug") as (_, take):
        snapshot = take()
    assert not any(each.managed for each in snapshot.heaps)
    assert any("-X dev" in each for each in snapshot.problems)


def damaged(take, monkeypatch, seed):
    """Of what is read in bulk, one word in 200 is another word, is random or has a bit wrong."""
    read_into = Memory.read_into

    def read_badly(self, values, address):
        read_into(self, values, address)
        if values.dtype == np.int64 and values.ndim == 1 and len(values) > 1000:
            slots = (int(address) + 8 * np.arange(len(values), dtype=np.uint64)) * np.uint64(MIXER)
            hashes = ((slots ^ slots >> np.uint64(29)) * np.uint64(MIXER + 2 * seed)).view(np.int64)
            hit = np.flatnonzero((hashes >> 32) % 200 == 0)
            ways = [values[hit - 7], hashes[hit], values[hit] ^ 1 << hashes[hit] % 40]
            values[hit] = np.choose((hashes[hit] >> 20) % 3, ways)

    monkeypatch.setattr(Memory, "read_into", read_badly)
    return take()


def test_a_damaged_heap_gives_a_partial_answer_that_says_so(take, monkeypatch):
    snapshot = damaged(take, monkeypatch, 0)
    assert snapshot.problems
    assert not [each for each in snapshot.problems if "CPython was not read: it is corrupt" in each]


@pytest.mark.long
@pytest.mark.parametrize("minor", interpreters.PYTHONS)
def test_other_damage_does_no_harm(minor, monkeypatch):
    with holding(minor) as (_, take):
        for seed in range(1, 9):
            with monkeypatch.context() as patch:
                problems = damaged(take, patch, seed).problems
            assert not [each for each in problems if "CPython was not read: it is corrupt" in each]


@pytest.mark.long
@pytest.mark.parametrize(
    ("minor", "keeper", "holders"),
    [
        (11, "global", ["__main__.PENDING"]),
        (10, "local", ["__main__.main.<locals>.server.store.unsent"]),
        (14, "local", ["__main__.main.<locals>.server.store.unsent"]),
        (13, "count", [None]),
        (11, "nothing", []),
        (12, "nothing", []),
    ],
)
def test_exactly_the_leak_of_a_busy_service_is_growing(minor, keeper, holders, tmp_path):
    def leaked():
        print(file=service.stdin, flush=True)
        return np.array(service.stdout.readline().split(), float)

    command = [interpreters.python(minor), taking.PROGRAMS / "python_service.py", keeper]
    with taking.ready(command) as service:
        before = leaked()
        result = profiling.ebpfprof("leaks", service.pid, "--json", "-o", tmp_path / "profile")
        seconds, size = leaked() - before
    growing = [each for each in json.loads(result.stdout)["leaks"] if each["verdict"] == "growing"]
    assert [each["held_by"] for each in growing] == holders
    for each in growing:
        assert (each["type"], each["heap"]) == ("Order", "managed")
        assert each["bytes_per_second"] == pytest.approx(size / seconds, rel=0.2)
