"""The rules for verdicts, and for telling a wrapper from a site."""

import numpy as np
import pytest

from ebpfprof.analysis.heap.rules import (
    Growth,
    Levels,
    judge_levels,
    judge_survivors,
    steady_growth,
)
from ebpfprof.analysis.heap.sites import _method, sites_of
from ebpfprof.capture.collectors.heap import exposure
from ebpfprof.capture.collectors.heap.sums import Sums
from ebpfprof.capture.collectors.heap.survivors import SURVIVOR, Inspection, SurvivorSet
from ebpfprof.recording import query
from ebpfprof.recording.heap_facts import Survivors
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import synthetic

SPAN = 32 * 10**9
GROWS, FLAT = Growth(1e5, 1e4), Growth(0, 0)
STEADY = [5] * 16


def survivors(intact, freed_late=0, came_back=0, came_back_late=0, verifiable=True, each=6400):
    sizes = [count * each for count in intact]
    return Survivors(0, intact, sizes, freed_late, came_back, came_back_late, verifiable)


@pytest.mark.parametrize(
    ("found", "growth", "verdict"),
    [
        (survivors(STEADY), GROWS, "growing"),
        (survivors([*STEADY[:-1], 900]), GROWS, "growing"),
        (survivors(STEADY), FLAT, "inconclusive"),
        (survivors(STEADY, each=10**6), GROWS, "inconclusive"),
        (survivors([0, 1] * 7 + [0, 0]), GROWS, "growing"),
        (survivors([0, 1] * 7 + [0, 0], came_back=1), GROWS, "inconclusive"),
        (survivors([0, 0, 1] * 4 + [0] * 4), GROWS, "inconclusive"),
        (survivors([9, 9, 8, 8, 7, 7, 7, 6, 6, 5, 5, 1, 1, 1, 1, 0]), GROWS, "inconclusive"),
        (survivors([1, 0, 2, 0, 1, 1, 2, 0, 0, 0, 0, 1, 1, 1, 0, 0]), GROWS, "growing"),
        (survivors([9, 9, 9, 9, 9, 2, 1, 0, 0, 1, 0, 1, 0, 0, 0, 0]), GROWS, "plateau"),
        (survivors([1, 1, 1, 1, 1, 2, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0]), GROWS, "inconclusive"),
        (survivors([0] * 8 + [2] * 8), GROWS, "inconclusive"),
        (survivors([0] * 15 + [900]), GROWS, "churn"),
        (survivors([0] * 11 + [50] * 5), GROWS, "inconclusive"),
        (survivors([50] * 5 + [0] * 11), GROWS, "plateau"),
        (survivors([50] * 12 + [0] * 4), GROWS, "plateau"),
        (survivors([50] * 5 + [0] * 11, verifiable=False), GROWS, "inconclusive"),
        (survivors(STEADY, freed_late=60), GROWS, "plateau"),
        (survivors(STEADY, freed_late=60, came_back=9), GROWS, "inconclusive"),
        (survivors(STEADY, freed_late=12), GROWS, "inconclusive"),
        (survivors(STEADY, came_back=300), GROWS, "churn"),
        (survivors([500] * 16, came_back=9, came_back_late=5), GROWS, "inconclusive"),
    ],
)
def test_survivors(found, growth, verdict):
    assert judge_survivors(found, 5000, SPAN, growth).verdict == verdict


@pytest.mark.parametrize(
    ("intact", "armed", "verdict"),
    [
        ([50] * 5 + [0] * 11, [100] * 16, "plateau"),
        ([50] * 5 + [0] * 11, [100] * 5 + [30] * 11, "plateau"),
        ([50] * 5 + [0] * 11, [1000] * 5 + [1] * 11, "inconclusive"),
        ([500] * 5 + [5] * 11, [1000] * 5 + [10] * 11, "inconclusive"),
    ],
)
def test_a_site_has_not_stopped_just_because_the_windows_have(intact, armed, verdict):
    assert judge_survivors(survivors(intact), 5000, SPAN, GROWS, armed).verdict == verdict


@pytest.mark.parametrize(
    ("blocks", "freed_late", "growth", "verdict"),
    [
        (range(300, 1000, 100), 0, GROWS, "growing"),
        (range(300, 1000, 100), 0, Growth(0, 600), "growing"),
        (range(300, 1000, 100), 0, FLAT, "inconclusive"),
        (range(300, 1000, 100), 200, GROWS, "inconclusive"),
        (range(7), 0, GROWS, "inconclusive"),
        ([300, 600, 900, 1000, 1000, 1000, 1000], 0, GROWS, "plateau"),
        ([300, 600, 800, 900, 950, 980, 1000], 0, GROWS, "inconclusive"),
        ([300, 400, 500, 600, 700, 800, 0], 0, GROWS, "churn"),
        ([30, 45, 40, 60, 55, 70, 90], 0, GROWS, "churn"),
        ([0] * 7, 0, GROWS, "churn"),
    ],
)
def test_levels(blocks, freed_late, growth, verdict):
    levels = Levels(list(blocks), [64 * count for count in blocks], 1, freed_late)
    assert judge_levels(levels, 1000, SPAN, growth).verdict == verdict


def test_growth_is_seen_beneath_large_passing_blocks():
    seconds = np.arange(21)
    times, passing = seconds * 10**9, 5e6 * (seconds % 3 == 1)
    assert steady_growth(times, 1e5 * seconds + passing) == pytest.approx(1e5, rel=0.1)
    assert steady_growth(times, passing) == 0
    assert steady_growth(times, 1e5 * np.minimum(seconds, 8)) == 0


def test_a_block_that_a_window_cut_off_is_no_survivor():
    brief, lasting, never_freed = 300, 400, 500
    stacks, buckets = np.array([brief, brief, lasting], np.uint64), np.array([13, 22, 21])
    lifetimes = Sums.of(stacks, buckets, np.array([990, 10, 50]))
    survivors = np.array([brief, brief, lasting, never_freed], np.uint64)
    usual = exposure.usual_lifetimes(survivors, lifetimes)
    assert usual.tolist() == [1 << 13, 1 << 13, 1 << 21, 0]
    weights = exposure.weights(np.array([3000, 90_000, 0, 0]), usual, 2 * 10**6)
    assert weights.tolist() == pytest.approx([0, 1, 1, 1], abs=0.01)


@pytest.mark.parametrize(
    ("stack", "caller", "method"),
    [
        ("main;check_auth;xmalloc;__libc_malloc", "check_auth", "malloc"),
        ("main;sdsnew;zmalloc_usable;ztrymalloc_usable;je_calloc", "sdsnew", "calloc"),
        ("main;copy;__strdup;malloc", "copy", "strdup"),
        ("main;add;std::vector<int>::push_back;operator new;malloc", "add", "operator new"),
        ("main;parse;alloc::raw_vec::finish_grow;__rust_realloc;realloc", "parse", "realloc"),
        ("main;session_alloc;malloc", "session_alloc", "malloc"),
        ("main;session_free;zfree;cfree", "session_free", "free"),
        ("xmalloc;malloc", "xmalloc", "malloc"),
    ],
)
def test_the_site_is_above_the_wrappers(tmp_path, stack, caller, method):
    with Recording.open(synthetic.write(tmp_path / "r", [(stack, 1)])) as recording:
        [site] = sites_of(recording, query.totals(recording, Selection()).stacks.tolist()).values()
    assert (site.caller.function, site.method) == (caller, method)


@pytest.mark.parametrize(
    ("function", "method"),
    [
        ("TCMallocInternalNew", "operator new"),
        ("TCMallocInternalNewArrayAligned_nothrow", "operator new[]"),
        ("TCMallocInternalSizeReturningNew", "operator new"),
        ("TCMallocInternalDeleteSized", "operator delete"),
        ("TCMallocInternalPosixMemalign", "posix_memalign"),
        ("tc_deletearray_sized", "operator delete[]"),
    ],
)
def test_tcmalloc_s_functions_have_their_standard_names(function, method):
    assert _method(function) == method


def test_a_c_function_called_delete_is_no_operator():
    assert _method("delete") == "delete"


@pytest.mark.parametrize(("contents", "intact", "alike"), [(7, 0, 6), (8, 6, 0)])
def test_a_few_survivors_that_look_like_a_leak_s_prove_nothing(contents, intact, alike):
    """Stack 1 keeps its six survivors. Stack 2 has 600, and all but six are soon freed."""
    watch, blocks = SurvivorSet(), np.zeros(606, SURVIVOR)
    blocks["key"], blocks["stack"] = np.arange(606), [1] * 6 + [2] * 600
    blocks["size"], blocks["window"], blocks["fingerprinted"] = 48, np.arange(606) + 1, True
    blocks["first"][:6], blocks["first"][6:] = 7, contents
    watch.admit(blocks, 1000)
    freed, never = np.arange(606) >= 12, np.zeros(606, np.bool_)
    seen = Inspection(blocks["first"], blocks["header"], freed, never)
    watch.judge(np.arange(606), seen, 10**9)
    found = watch.evidence(0, 30 * 10**9)
    assert (sum(found[1].intact), found[1].alike) == (6, 0)
    assert (sum(found[2].intact), found[2].alike) == (intact, alike)


@pytest.mark.parametrize(
    ("distinct", "written", "verdict"),
    [(True, 255, "plateau"), (False, 255, "inconclusive"), (True, 0, "inconclusive")],
)
def test_late_frees_make_a_plateau_only_of_blocks_that_can_be_told_apart(
    distinct, written, verdict
):
    """One block is born every 0.1 s. Each looks intact at the end, and then the older half goes."""
    watch, blocks, every = SurvivorSet(), np.zeros(320, SURVIVOR), np.arange(320)
    blocks["key"], blocks["born"], blocks["window"] = every, every * 10**8, every + 1
    blocks["first"] = blocks["latest"] = every[:, None] * distinct
    blocks["stack"], blocks["size"], blocks["written"], blocks["fingerprinted"] = 1, 64, written, 1
    watch.admit(blocks, 1000)
    for freed in (every < 0, every < 160):
        watch.judge(every, Inspection(blocks["first"], blocks["header"], freed, every < 0), SPAN)
    found = watch.evidence(0, SPAN)[1]
    assert found.freed_late == 160
    assert judge_survivors(found, 5000, SPAN, FLAT).verdict == verdict


def test_one_block_in_use_at_the_last_step_is_still_churn():
    levels = Levels([0] * 6 + [1], [0] * 6 + [64], 1, 0)
    assert judge_levels(levels, 1000, SPAN, Growth(0, 0)).verdict == "churn"
