"""Sets of addresses and the search from the roots, against plain Python."""

from collections import deque

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from ebpfprof.worker.snapshot.forest import Forest
from ebpfprof.worker.snapshot.index import AddressIndex
from ebpfprof.worker.snapshot.pointers import Graph
from ebpfprof.worker.snapshot.spans import Spans

UNTIMED = settings(deadline=None, suppress_health_check=[HealthCheck.too_slow])
RANGES = st.lists(st.tuples(st.integers(0, 60), st.integers(0, 60)), max_size=6)


def members(ranges):
    return {address for start, end in ranges for address in range(start, end)}


@UNTIMED
@given(RANGES, RANGES)
def test_spans_behave_as_sets(first, second):
    a, b, every = Spans.of(first), Spans.of(second), np.arange(64)
    assert members(a | b) == members(first) | members(second)
    assert members(a - b) == members(first) - members(second)
    assert members(a & b) == members(first) & members(second)
    assert set(every[a.holds(every)].tolist()) == members(first) and a.size == len(members(first))
    covered = [len(members(first) & set(range(start, start + 9))) for start in range(64)]
    assert a.covered(every, every + 9).tolist() == covered


def held_by_root(children, roots):
    """The forest's count of objects for each root."""
    firsts = np.cumsum([0, *map(len, children)], dtype=np.int32)
    forest = Forest(Graph(firsts, np.array([c for own in children for c in own], np.int32)))
    forest.grow(np.arange(len(roots)), np.array(roots, np.int32))
    totals = forest.totals(np.ones(len(children), np.uint8))
    assert sum(map(len, forest.levels)) == (~forest.unreached).sum()
    return [int(totals[forest.parents == ~number].sum()) for number in range(len(roots))]


def searched(children, roots):
    owners = {}
    for number, root in enumerate(roots):
        owners.setdefault(root, number)
    queue = deque(owners)
    while queue:
        for child in children[source := queue.popleft()]:
            if child not in owners:
                owners[child] = owners[source]
                queue.append(child)
    return np.bincount(list(owners.values()), minlength=len(roots)).tolist()


@UNTIMED
@given(st.integers(0, 1000), st.sampled_from([1.0, 1.1, 3.0]))
def test_each_object_goes_to_the_nearest_root(seed, degree):
    random, count = np.random.default_rng(seed), 2000
    degrees = np.maximum(random.poisson(degree - 1, count) + 1, 1)
    children = [random.integers(0, count, each).tolist() for each in degrees]
    roots = random.integers(0, count, 5).tolist()
    assert held_by_root(children, roots) == searched(children, roots)


def test_a_long_list_that_ends_in_a_wide_tree_is_followed_to_its_end():
    count = 200_000
    children = [[n + 1] for n in range(count)] + [list(range(count + 1, count + 500))]
    children += [[] for _ in range(499)]
    assert held_by_root(children, [0, 150_000]) == [150_000, 50_500]


@pytest.mark.parametrize("count", [1, 5, 70_000])
@pytest.mark.parametrize("widest", [3, 100, 5000])
def test_the_index_finds_the_address_below_a_pointer(count, widest):
    random = np.random.default_rng(1)
    addresses = 8 * random.integers(1, widest, count).cumsum() + (1 << 40)
    pointers = random.integers(addresses[0], addresses[-1] + 9000, 1000)
    pointers = np.concatenate([pointers, addresses, [2**63 - 1]])
    index = AddressIndex(addresses)
    assert (index.nearest(pointers) == addresses.searchsorted(pointers, "right") - 1).all()
    assert set(index.nearest(np.array([-(2**63), 0, addresses[0] - 1])).tolist()) <= {0, -1}


def test_a_weak_edge_gives_only_what_no_other_edge_reaches():
    # 0 -> 1 -> 2 -> 3, and weakly 4 -> 3 and 4 -> 5.
    firsts, targets = np.array([0, 1, 2, 3, 3, 5, 5], np.int32), np.array([1, 2, 3, 3, 5], np.int32)
    forest = Forest(Graph(firsts, targets, np.arange(5) >= 3))
    forest.grow(np.arange(2), np.array([0, 4], np.int32))
    forest.follow_weak()
    assert forest.parents.tolist() == [~0, 0, 1, 2, ~1, 4]
