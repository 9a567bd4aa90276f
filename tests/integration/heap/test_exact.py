"""`--heap exact` against programs that keep their own ledger."""

import re
import signal
import time

import pytest

from tests import profiling
from tests.integration.heap import programs
from tests.integration.heap.programs import assert_exact, built, profiled, table


@pytest.mark.parametrize("allocator", programs.LIBRARIES)
def test_every_function_equals_the_ledger_with_eight_threads(build, tmp_path, allocator):
    """Nested calls and aliases count once, failed calls not at all, and resizes do not drift."""
    program = built(build, "heap_ledger.c", allocator)
    profile, ledger = profiled(tmp_path, [program, 300, "every", "resize", "fail", "older", "map"])
    found = assert_exact(profile, ledger)
    assert len(ledger) >= 11
    assert found["fail_to_allocate"] == found["free_older_blocks"] == (0, 0, 0, 0)
    allocs, size, frees, freed = found["by_realloc_call"]
    assert (allocs, size) == (frees, freed)
    heap = profile.report["heap"]
    assert (heap["allocator"], heap["mode"], heap["unmeasured_bytes"]) == (allocator, "exact", {})


ONLY_EMULATED = """
import pathlib
from ebpfprof.capture.collectors.heap.collector import HeapCollector as Heap
choose, closed, hits = Heap.choose, Heap.window_closed, []
def emulated(self, image, found):
    probes = choose(self, image, found)
    assert not any(probe.returning for probe in probes)
    return [probe for probe in probes if probe.site.emulated]
def counted(self, window):
    closed(self, window)
    hits.append(window.hits)
    pathlib.Path(__file__).with_name("hits").write_text(str(sum(hits)))
Heap.choose, Heap.window_closed = emulated, counted
"""


@pytest.mark.parametrize("allocator", programs.LIBRARIES)
def test_the_fast_path_takes_three_traps_and_no_single_step(build, tmp_path, allocator):
    """One where malloc starts, one where it ends, and one for free. musl has no fast path."""
    command = [built(build, "heap_ledger.c", allocator), 2000, "pairs"]
    profile, _ = profiled(tmp_path, command, env=programs.patched(tmp_path, ONLY_EMULATED))
    assert 1990 <= programs.measured(profile)["by_malloc_call"][0] <= 2000
    assert int((tmp_path / "hits").read_text()) < 2000 * (5.1 if allocator == "musl" else 3.1)


@pytest.fixture(scope="module")
def glibc(build, tmp_path_factory):
    command = [built(build, "heap_ledger.c"), 300, "every", "older", "jump"]
    return profiled(tmp_path_factory.mktemp("glibc"), command)


def test_a_call_that_is_left_by_longjmp_hides_no_later_ones(glibc):
    profile, ledger = glibc
    assert ledger["jump_out_of_calls"][0] == 100
    assert_exact(profile, ledger)


def test_callers_are_listed_by_line_and_method(glibc):
    profile, _ = glibc
    methods = {row["caller"].split()[0]: row["method"] for row in table(profile, "callers")}
    for method in ("malloc", "calloc", "realloc", "reallocarray", "strdup", "strndup", "valloc"):
        assert methods[f"by_{method}_call"] == method
    text = profiling.ebpfprof("report", profile.path, "--table", "callers", "--sort", "live_bytes")
    assert re.search(r"by_calloc_call heap_ledger\.c:\d+ +calloc", text.stdout)
    assert all(words in text.stdout for words in ("[other]", "total", "Measured from", "exact"))
    rows = table(profile, "functions", "--sort", "alloc_calls")
    assert [row["alloc_calls"] for row in rows] == sorted(r["alloc_calls"] for r in rows)[::-1]
    refusal = profiling.ebpfprof(
        "report", profile.path, "--table", "frees", "--sort", "x", check=False
    )
    assert refusal.returncode and "free_calls" in refusal.stderr


def test_frees_libraries_and_threads_add_up(glibc):
    profile, ledger = glibc
    allocs, size, frees, freed = map(sum, zip(*ledger.values(), strict=True))
    library = next(row for row in table(profile, "libraries") if row["library"] == "heap_ledger")
    assert tuple(library[key] for key in programs.FIGURES) == (allocs, size, frees, freed)

    rows = {row["caller"].split()[0]: row for row in table(profile, "frees")}
    own = [rows[name] for name in ("discard", "by_realloc_call", "by_reallocarray_call")]
    assert (sum(r["free_calls"] for r in own), sum(r["free_bytes"] for r in own)) == (frees, freed)
    older = rows["free_older_blocks"]
    assert (older["free_calls"], older["untracked_calls"], older["free_bytes"]) == (100, 100, 0)

    threads = table(profile, "threads")
    workers = [row for row in threads if row["tid"] != row["pid"]]
    assert [row["alloc_objects"] for row in workers] == [300 + 196] * 8
    assert all(row["inuse_space_bytes"] >= 0 and row["free_calls"] > 0 for row in threads)


def test_profiles_and_histograms_agree_with_the_ledger(glibc):
    profile, ledger = glibc
    allocs, size, frees, freed = ledger["by_calloc_call"]
    for name, truth in (("alloc_objects", allocs), ("inuse_space", size - freed)):
        stacks = profiling.under(
            profile.folded(profile=name), "use_every_function", "by_calloc_call"
        )
        assert stacks.total() == truth
    sites = {site["function"]: site for site in profile.report["heap"]["sites"]}
    assert sites["by_strdup_call"]["sizes"] == [
        {"below": 128, "blocks": ledger["by_strdup_call"][0]}
    ]
    assert sum(bucket["blocks"] for bucket in sites["by_calloc_call"]["lifetimes_ns"]) == frees


@pytest.mark.parametrize("allocator", ["glibc", "jemalloc", "tcmalloc", "mimalloc"])
def test_new_and_delete_are_seen_and_new_may_throw(build, tmp_path, allocator):
    program = built(build, "heap_new.cc", allocator)
    if allocator == "mimalloc":
        # Debian's is built as C, and aborts where others throw.
        program = built(build, "heap_new.cc", allocator, "-DWITHOUT_THROWING")
    profile, ledger = profiled(tmp_path, [program])
    assert_exact(profile, ledger)
    assert profile.report["heap"]["allocator"] == allocator


@pytest.mark.parametrize("allocator", ["glibc", "musl", "jemalloc"])
def test_static_allocators(build, tmp_path, allocator):
    program = built(build, "heap_ledger.c", allocator, "-static", "-UWITH_PVALLOC", "-lm")
    profile, ledger = profiled(tmp_path, [program, 200, "every"])
    assert_exact(profile, ledger)
    assert profile.report["heap"]["allocator"] == allocator


def test_calls_that_jump_to_unknown_code_are_counted_and_owned_up_to(build, tmp_path):
    profile, ledger = profiled(tmp_path, [build("heap_forwarding.c", "-g", "-fno-builtin")])
    assert_exact(profile, ledger)
    assert any("passed 1,000 sampled calls on" in notice for notice in profile.report["notices"])


def test_a_stripped_static_allocator_is_reported(build, tmp_path):
    program = built(build, "heap_ledger.c", "glibc", "-static", "-s")
    profile, _ = profiled(tmp_path, [program, 200000, "keep"])
    assert profile.report["heap"]["allocator"] is None
    assert any("allocator cannot be found" in notice for notice in profile.report["notices"])
    assert profile.folded(profile="page_faults").total() > 500


@pytest.mark.parametrize("situation", ["inside", "seccomp", "orphan"])
def test_awkward_targets(build, tmp_path, situation):
    """In the middle of a call; under an allow-list of system calls; without a main thread."""
    assert_exact(*profiled(tmp_path, [built(build, "heap_ledger.c"), 1000, situation, "pairs"]))


def test_a_command_is_counted_from_its_start_and_through_exec(build, tmp_path):
    program = built(build, "heap_ledger.c")
    command = ["sh", "-c", f"exec {program} 20 pairs"]
    profile = profiling.run(tmp_path / "run.ebpfprof", command, programs.EXACT[1:], input="\n")
    found = programs.measured(profile)
    assert found["by_malloc_call"] == (20, 1280, 20, 1280)
    assert profile.report["heap"]["allocator"] == "glibc"
    assert found["main"] == (100, 10000, 0, 0)


def test_a_command_that_outruns_the_profiler_keeps_its_stacks(build, tmp_path):
    env = programs.patched(tmp_path, programs.SLOW_LOOP)
    command = [built(build, "heap_ledger.c"), 500, "pairs"]
    profile = profiling.run(tmp_path / "r", command, programs.EXACT[1:], env=env, input="\n")
    assert programs.measured(profile)["by_malloc_call"] == (500, 32000, 500, 32000)


def test_a_stopped_profiler_loses_stacks_but_no_free(build, tmp_path):
    """There are also more stacks than the table holds."""
    path, stacks = tmp_path / "stopped.ebpfprof", 1 << 16
    with (
        programs.waiting([built(build, "heap_ledger.c"), stacks, "paths"]) as process,
        profiling.attached(path, process.pid, flags=programs.EXACT) as profile,
    ):
        profile.process.send_signal(signal.SIGSTOP)
        programs.go(process)
        programs.read_ledger(process)
        profile.process.send_signal(signal.SIGCONT)
    found, heap = programs.measured(profile), profile.report["heap"]
    assert found["[lost]"][0] > 0 and found["descend"][0] > 0
    assert (heap["allocs"], heap["live"], heap["live_bytes"]) == (stacks, 0, 0)
    assert any("[lost]" in notice for notice in profile.report["notices"])


LOST_BY_OTHERS = """
from ebpfprof.capture.collectors.heap.collector import HeapCollector as Heap
loaded, closed = Heap.loaded, Heap.window_closed
Heap.loaded = lambda self, bpf: (loaded(self, bpf), self._maps.processes["lost_frees"].fill(7))
Heap.window_closed = lambda self, w: (closed(self, w), self._maps.processes["lost_frees"].fill(9))
"""


def test_frees_that_an_earlier_process_lost_are_not_inherited(build, tmp_path):
    command = [built(build, "heap_ledger.c"), 10, "pairs"]
    profile, _ = profiled(tmp_path, command, env=programs.patched(tmp_path, LOST_BY_OTHERS))
    assert [process["lost_frees"] for process in profile.report["heap"]["processes"]] == [2]


SMALL_MAPS = """
from ebpfprof.capture.collectors.heap import collector
collector._EXACT_ENTRIES.update(heap_blocks=1000, heap_tallies_0=2048, heap_tallies_1=2048)
"""


def test_full_maps_are_shown_and_leave_nothing_live(build, tmp_path):
    env = programs.patched(tmp_path, SMALL_MAPS)
    with (
        programs.waiting([built(build, "heap_ledger.c"), 4000, "paths", "keep"]) as process,
        profiling.attached(
            tmp_path / "f.ebpfprof", process.pid, flags=programs.EXACT, env=env
        ) as p,
    ):
        programs.go(process)
        programs.read_ledger(process)
    found, heap = programs.measured(p), p.report["heap"]
    assert found["[other]"][0] > 0
    assert found["descend"][:2] == found["descend"][2:]
    assert (heap["allocs"], heap["live"]) == (8000, 1000)
    assert any("full for 3,000 blocks" in notice for notice in p.report["notices"])


@pytest.mark.long
def test_outstanding_bytes_equal_those_of_memleak(build, tmp_path):
    command = [built(build, "heap_ledger.c"), 2000, "pairs", "keep"]
    profile, _ = profiled(tmp_path, command)
    with programs.waiting(command) as process, programs.memleak(process.pid) as memleak:
        programs.go(process)
        programs.read_ledger(process)
        time.sleep(3.5)
        memleak.kill()
        # The last table may be cut short.
        latest = memleak.communicate()[0].split("stacks with outstanding allocations")[-2]
    outstanding = sum(map(int, re.findall(r"(\d+) bytes in \d+ allocations", latest)))
    assert outstanding == profile.report["heap"]["live_bytes"] == 2000 * 24
