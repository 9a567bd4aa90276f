"""Snapshots of Node, against V8's own figures."""

import collections
import itertools
import json
import time

import numpy as np
import pytest

from ebpfprof.common.snapshots import NO_HOLDER, Parts, Role
from ebpfprof.runtimes.node.heap.pages import PAGE_BYTES
from ebpfprof.worker.snapshot.census import Census
from ebpfprof.worker.snapshot.pointers import STACKS
from ebpfprof.worker.snapshot.targets import open_target
from tests import needs, profiling
from tests.integration.snapshots import taking

PROGRAMS = taking.PROGRAMS / "node"
MOVING = {
    ("moving.cjs:copied", "Copied"): 5000,
    ("moving.cjs:huge", "Huge"): 40000,
    ("moving.cjs:wrapped", "Wrapped"): 5000,
    ("moving.cjs:queue", "Queued"): 5000,
    ("moving.cjs:table", "Rehashed"): 1000,
}
VERSIONS = ["node", *(pytest.param(f"node{n}", marks=pytest.mark.long) for n in (22, 24))]


@pytest.fixture(scope="module", params=VERSIONS)
def node(request):
    name = request.param
    return needs.tool(name) if name == "node" else needs.file(needs.TOOLS / name / "bin/node")


@pytest.fixture(scope="module")
def holders(node, tmp_path_factory):
    """Our snapshot, V8's statistics, and the counts by name in V8's snapshot."""
    path = tmp_path_factory.mktemp("node") / "own.heapsnapshot"
    with taking.ready([node, "--expose-gc", PROGRAMS / "holders.cjs"]) as process:
        found = snapshot(process)
        print(path, file=process.stdin, flush=True)
        assert process.stdout.readline() == "written\n"
    return found, json.loads(process.first_line), counts_in(json.loads(path.read_text()))


def counts_in(snapshot):
    meta, nodes = snapshot["snapshot"]["meta"], snapshot["nodes"]
    kinds, names = (nodes[place :: len(meta["node_fields"])] for place in (0, 1))
    wanted = meta["node_types"][0].index("object")
    return collections.Counter(
        snapshot["strings"][name] for kind, name in zip(kinds, names, strict=True) if kind == wanted
    )


def snapshot(process, after_read=None):
    """`after_read` is given the words and the address of each read of a page's objects."""
    with taking.in_process(process.pid) as (job, files):
        target = open_target(job, files)
        memory, read_into = target.memory, target.memory.read_into

        def watched(values, address):
            read_into(values, address)
            is_area = address % PAGE_BYTES and (address + values.nbytes) % PAGE_BYTES == 0
            if is_area and values.nbytes > 0.95 * PAGE_BYTES and values.base is not None:
                after_read(values, address)

        memory.read_into = watched if after_read else read_into
        return Census(target).snapshot(Parts(other=1 << 40))


def holder(found, path):
    paths = [each.path for each in found.holders]
    return found.holders[paths.index(path)]


def count(found, path, name):
    return sum(each.objects for each in holder(found, path).types if each.name == name)


def heaps_of_v8(found):
    return [each for each in found.heaps if each.name.startswith("V8")]


def own_objects(found):
    """The counts of the program's own classes, by root."""
    return {
        (root.path, each.name): each.objects
        for root in found.holders
        for each in root.types
        if root.parent == NO_HOLDER and each.managed and each.role == Role.OWN
    }


def test_the_heap_is_as_large_as_v8_says(holders):
    found, own, _ = holders
    (heap,) = heaps_of_v8(found)
    assert heap.allocated_bytes == pytest.approx(own["used"], rel=0.05)
    assert not found.problems


def test_objects_are_counted_as_in_v8s_own_snapshot(holders):
    found, _, counts = holders
    ours = {each.name: each.objects for each in found.types}
    for name in ("Order", "Session", "Detail", "WeakRef"):
        assert ours[name] == pytest.approx(counts[name], rel=0.01)


@pytest.mark.parametrize(
    ("path", "name", "objects"),
    [
        ("holders.cjs:pending", "Order", 50000),
        ("holders.cjs:shop.state.sessions", "Session", 20000),
        ("holders.cjs:shop.#receipts", "Order", 3000),
        ("holders.cjs:exports.catalog", "Order", 7000),
        ("globalThis.registry", "Order", 6000),
        ("holders.cjs:start.backlog", "Order", 4000),
        ("holders.cjs:first.seen", "Order", 2000),
        ("holders.cjs:second.seen", "Order", 1000),
        ("holders.cjs:bus._events", "Session", 3500),
        ("holders.cjs:held.keys", "Detail", 1500),
    ],
)
def test_a_holder_is_named_as_the_program_names_it(holders, path, name, objects):
    assert count(holders[0], path, name) == objects


def test_weak_references_and_dead_closures_hold_nothing(holders):
    found, _, counts = holders
    assert counts["Forgotten"] <= 1
    held = {path: n for (path, name), n in own_objects(found).items() if name == "Forgotten"}
    # A word that was left on a stack may point to some.
    assert held.keys() <= {"garbage", STACKS}
    assert sum(held.values()) >= 10000


def test_a_computed_key_is_not_recorded(holders):
    assert count(holders[0], "holders.cjs:byToken[]", "Order") == 2500
    assert "secretToken" not in repr(holders[0])


def test_the_contents_of_buffers_count_for_their_holder(holders):
    assert holder(holders[0], "holders.cjs:buffers").bytes == pytest.approx(4e6, rel=0.01)


def test_the_contents_of_dead_buffers_are_garbage(holders):
    types = holder(holders[0], "garbage").types
    assert sum(each.bytes for each in types if not each.managed) == pytest.approx(4e6, rel=0.25)


def test_the_ring_of_timers_is_one_holder(holders):
    paths = [each.path for each in holders[0].holders if any(t.name == "Job" for t in each.types)]
    assert [path.rpartition(":")[2] for path in paths] == ["timerListMap", "timerListMap[]"]


def test_the_variables_of_an_es_module_are_named(node):
    with taking.ready([node, "--expose-gc", PROGRAMS / "module.mjs"]) as process:
        found = taking.memory(process.pid)
    for name, orders in {"exported": 3000, "inner": 2000, "wide.v42": 1000}.items():
        held = taking.holder(found, f"module.mjs:{name}")
        assert (held["type"], held["objects"]) == ("Order", orders + 2)


def test_a_worker_thread_has_a_heap_of_its_own(node):
    with taking.ready([node, "--expose-gc", PROGRAMS / "holders.cjs", "worker"]) as process:
        found = snapshot(process)
    assert len(heaps_of_v8(found)) == 2
    assert count(found, "holders.cjs:jobs", "Job") == 8000


def snapshot_with_collections(node, kind, reads):
    """The program replaces its young objects and collects after each of these reads of a page."""
    numbers = itertools.count()
    with taking.ready([node, "--expose-gc", PROGRAMS / "moving.cjs"]) as process:

        def collect(words, address):
            if next(numbers) in reads:
                print(kind, file=process.stdin, flush=True)
                assert process.stdout.readline() == "done\n"

        return snapshot(process, collect)


@pytest.mark.parametrize(("kind", "reads"), [("minor", range(30)), ("major", [5])])
def test_objects_that_move_during_the_read_keep_their_holder(node, kind, reads):
    found = snapshot_with_collections(node, kind, reads)
    assert own_objects(found) == MOVING
    assert not found.problems


@pytest.mark.parametrize("kind", ["minor", "major"])
def test_a_heap_that_never_stands_still_is_not_guessed_at(node, kind):
    found = snapshot_with_collections(node, kind, range(1 << 30))
    assert not heaps_of_v8(found)
    assert any("during every attempt" in each for each in found.problems)


@pytest.mark.long
def test_a_running_program_is_read_right_or_not_at_all(node):
    with taking.ready([node, "--expose-gc", PROGRAMS / "moving.cjs", "busy"]) as process:
        read = [found for _ in range(10) if not (found := snapshot(process)).problems]
    assert read
    for found in read:
        assert {key: own_objects(found).get(key) for key in MOVING} == pytest.approx(
            MOVING, rel=0.05
        )


def test_damaged_pages_give_a_partial_answer_that_says_so(node):
    damaged, random = set(), np.random.default_rng(0)

    def damage(words, address):
        if len(damaged) < 12 or address in damaged:
            damaged.add(address)
            words[:] = random.integers(-(1 << 63), 1 << 63, len(words))

    with taking.ready([node, "--expose-gc", PROGRAMS / "holders.cjs"]) as process:
        found = snapshot(process, damage)
    (heap,) = heaps_of_v8(found)
    assert 0.5 < heap.allocated_bytes / json.loads(process.first_line)["used"] < 0.95
    assert any("is damaged" in each for each in found.problems)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.long) for n in range(1, 9))]
)
def test_swapped_words_and_flipped_bits_crash_nothing(node, seed):
    random = np.random.default_rng(seed)

    def damage(words, address):
        swapped, others, flipped = random.integers(len(words), size=(3, 4 ** (3 + seed % 3)))
        words[swapped] = words[others]
        words[flipped] ^= 1 << random.integers(63, size=len(flipped))

    with taking.ready([node, "--expose-gc", PROGRAMS / "holders.cjs"]) as process:
        found = snapshot(process, damage)
    assert heaps_of_v8(found)
    assert not any("corrupt" in each for each in found.problems)


def growing_in_service(node, argument):
    """The verdicts that say `growing`, and the orders that the service kept in a second."""
    needs.root()
    with taking.ready([node, PROGRAMS / "service.cjs", argument]) as process:
        time.sleep(2)
        report = json.loads(profiling.ebpfprof("leaks", process.pid, "--json").stdout)
        print(file=process.stdin, flush=True)
        seconds, orders = np.subtract(
            *map(json.loads, (process.stdout.readline(), process.first_line))
        )
    return [each for each in report["leaks"] if each["verdict"] == "growing"], orders / seconds


@pytest.mark.long
def test_one_order_in_hundreds_is_found_beside_churn_and_a_full_cache(node):
    (leak,), orders = growing_in_service(node, "leak")
    assert (leak["held_by"], leak["type"]) == ("service.cjs:pending", "Order")
    # An order, its array with 100 elements, and its slot in `pending`.
    assert leak["bytes_per_second"] == pytest.approx(orders * (40 + 32 + 816 + 8), rel=0.2)


@pytest.mark.long
def test_without_the_leak_nothing_grows(node):
    assert growing_in_service(node, "sound")[0] == []
