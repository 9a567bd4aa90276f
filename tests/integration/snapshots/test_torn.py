"""Snapshots of a heap that changes, of a process that exits, and with readers that fail."""

import contextlib

import numpy as np
import pytest

from ebpfprof.common.snapshots import Fate
from ebpfprof.worker.snapshot.heap import Rank, Roots
from ebpfprof.worker.snapshot.native import glibc
from ebpfprof.worker.snapshot.native.glibc.heap import GlibcHeap
from ebpfprof.worker.snapshot.pointers import GraphBuilder
from tests.integration.snapshots.native import held
from tests.integration.snapshots.taking import in_process, ready

QUEUED, PASSING, NODE_BYTES = 10000, 5, 112


class Churn:
    def __init__(self, process, job, files):
        self.process, self._job, self._files = process, job, files

    def do(self, step):
        print(step, file=self.process.stdin, flush=True)
        assert self.process.stdout.readline() == "done\n"

    def snapshot(self, before_search=lambda: None):
        """`before_search` runs when the blocks are listed and the roots read."""
        add_edges = GraphBuilder.add_edges

        def delayed(*arguments):
            before_search()
            add_edges(*arguments)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(GraphBuilder, "add_edges", delayed)
            taken = self._job.run(self._files)
        return taken and taken.snapshot


@contextlib.contextmanager
def churning(build, *arguments):
    program = build("snapshots/native_churn.c", "-pthread")
    with ready([program, *arguments]) as process, in_process(process.pid) as (job, files):
        yield Churn(process, job, files)


@pytest.fixture
def churn(build):
    with churning(build) as found:
        yield found


def nodes(snapshot):
    """The holders that have many nodes of the lists, with their counts."""
    counts = {
        holder.path: total.objects
        for holder in snapshot.holders
        for total in holder.types
        if total.name == f"{NODE_BYTES} B block"
    }
    return {path: count for path, count in counts.items() if count > QUEUED / 5}


def lost(snapshot):
    return sum(holder.bytes for holder in snapshot.holders if holder.fate == Fate.LOST)


def fail(*_):
    raise IndexError


BOTH = pytest.approx({"queue": QUEUED, "server": QUEUED}, abs=PASSING + 1)


@pytest.mark.parametrize("step", ["pop", "reuse in queue", "reuse in server", "point inside"])
def test_a_list_keeps_its_holder_when_its_head_changes(churn, step):
    snapshot = churn.snapshot(lambda: churn.do(step))
    assert (nodes(snapshot), lost(snapshot)) == (BOTH, 0)


def test_a_pointer_into_the_middle_of_a_node_does_not_take_the_list(churn):
    churn.do("pop")
    churn.do("point inside")
    assert nodes(churn.snapshot()) == BOTH


def test_blocks_that_are_freed_meanwhile_are_not_lost(churn, monkeypatch):
    read_heaps = glibc.read_heaps

    def read_and_replace(target):
        heaps = read_heaps(target)
        for _ in range(5):
            churn.do("replace")
        return heaps

    for _ in range(40):
        churn.do("replace")
    monkeypatch.setattr(glibc, "read_heaps", read_and_replace)
    snapshots = [churn.snapshot() for _ in range(3)]
    assert all(held(each, "no known holder").bytes for each in snapshots)
    assert list(map(lost, snapshots)) == [0, 0, 0]
    assert snapshots[-1].lost_bytes == 0


@pytest.mark.long
def test_a_busy_heap_gives_no_list_to_another_variable(build):
    with churning(build, "busy") as churn:
        for _ in range(20):
            snapshot = churn.snapshot()
            assert "slots" not in nodes(snapshot)
            assert (snapshot.lost_bytes or 0) < QUEUED * NODE_BYTES / 10


def check_outline(snapshot, why):
    assert snapshot.problems == [f"No holders were found: {why}."]
    assert (snapshot.holders, snapshot.lost_bytes) == ([], None)
    assert snapshot.types[0].objects == 2 * QUEUED + 1
    assert snapshot.parts.native_live == pytest.approx(2 * QUEUED * NODE_BYTES, rel=0.02)


def test_a_process_that_exits_in_mid_read_gets_its_parts_and_types(churn):
    def end():
        churn.process.kill()
        churn.process.wait()

    check_outline(churn.snapshot(end), "the process exited or called exec meanwhile")


def test_too_little_memory_costs_only_the_holders(churn):
    snapshot = churn.snapshot(lambda: np.zeros(1 << 60, np.uint8))
    check_outline(snapshot, "the profiler has too little memory for that")


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        ("link", "Some fields were not named"),
        ("size_now", "Some new blocks were not read"),
        ("leaked", "Lost objects of glibc"),
        ("remedy", "No remedy was found"),
    ],
)
def test_a_readers_method_that_fails_costs_only_its_answer(churn, monkeypatch, method, problem):
    monkeypatch.setattr(GlibcHeap, method, fail)
    snapshot = churn.snapshot(lambda: churn.do("reuse in queue"))
    assert [each[: len(problem)] for each in snapshot.problems] == [problem]
    assert nodes(snapshot) == BOTH


def altered(monkeypatch, **changes):
    read_heaps = glibc.read_heaps

    def read_and_alter(target):
        (heap,) = read_heaps(target)
        vars(heap).update({name: change(heap) for name, change in changes.items()})
        return [heap]

    monkeypatch.setattr(glibc, "read_heaps", read_and_alter)


def test_nothing_is_lost_if_some_edges_are_missing(churn, monkeypatch):
    altered(monkeypatch, edges=lambda _: map(fail, [0]))
    snapshot = churn.snapshot()
    assert "Some references in the heap of glibc" in snapshot.problems[0]
    assert (nodes(snapshot), snapshot.lost_bytes) == (BOTH, None)


def test_a_root_that_cannot_be_named_is_no_known_holder(churn, monkeypatch):
    def roots(heap):
        objects = heap.addresses[heap.sizes == NODE_BYTES]
        return [Roots(Rank.NAMED, fail, np.zeros_like(objects), objects)]

    altered(monkeypatch, roots=roots)
    snapshot = churn.snapshot()
    assert "Some roots were not named" in snapshot.problems[0]
    assert list(nodes(snapshot)) == ["no known holder"]


@pytest.mark.parametrize(
    ("column", "change", "fault"),
    [
        ("addresses", lambda heap: heap.addresses[::-1], "its objects are out of order"),
        ("sizes", lambda heap: heap.sizes.astype(int) * 4, "its objects overlap"),
        ("sizes", lambda heap: -heap.sizes.astype(int), "an address or a size is out of range"),
        ("types", lambda heap: heap.types + 9999, "a type is out of range"),
        ("scanned", lambda heap: heap.scanned[1:], "its columns differ in length"),
    ],
)
def test_columns_that_break_the_contract_cost_their_heap(churn, monkeypatch, column, change, fault):
    altered(monkeypatch, **{column: change})
    snapshot = churn.snapshot()
    (problem,) = snapshot.problems
    assert problem.startswith("The heap of glibc was not read") and fault in problem
    assert snapshot.heaps == []
