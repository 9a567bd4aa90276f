"""The heap of glibc's malloc, against its own figures and LeakSanitizer's."""

import os
import re
import subprocess
import time
from pathlib import Path

import pytest

from ebpfprof.common.snapshots import Role
from ebpfprof.worker.snapshot.native import glibc
from ebpfprof.worker.snapshot.native.glibc.reader import DAMAGED
from tests import needs
from tests.integration.snapshots import taking
from tests.integration.snapshots.native import MB, SESSIONS, SOURCE, held, read_scrambled, running

EVERYTHING = "lost held fast_bins mapped threads"


@pytest.fixture
def program(build):
    return build(SOURCE, "-pthread")


def check_figures(process, snapshot):
    (heap,) = snapshot.heaps
    assert snapshot.problems == []
    assert heap.allocated_bytes == pytest.approx(process.figures["allocated"], rel=0.02)
    assert heap.free_bytes == pytest.approx(process.figures["free"], rel=0.05)


@pytest.mark.parametrize("flags", [(), ("-static", "-s")], ids=["dynamic", "static and stripped"])
def test_the_totals_are_those_of_mallinfo(build, flags):
    with running(build(SOURCE, "-pthread", *flags), EVERYTHING) as process:
        check_figures(process, process.snapshot())


def test_holders_have_their_blocks_wherever_they_lie(program):
    with running(program, "held fast_bins mapped sub_heaps") as process:
        snapshot = process.snapshot()
    sessions = held(snapshot, "sessions")
    assert (sessions.objects, sessions.types[0].name) == (SESSIONS, "112 B block")
    assert held(snapshot, "pinned").objects == 3 * MB // 48 // 10
    assert held(snapshot, "buffers").objects == 10
    assert held(snapshot, "buffers").bytes == pytest.approx(12 * MB, rel=0.02)
    in_thread = held(snapshot, "of_threads")
    assert (in_thread.objects, in_thread.types[0].name) == (1500, "64 to 128 KB block")
    assert (snapshot.lost_bytes, snapshot.problems) == (0, [])


@pytest.mark.parametrize("obstacle", ["own_sbrk", "blocked_brk"])
def test_a_main_arena_in_several_parts_is_read(program, obstacle):
    with running(program, f"held {obstacle} held mapped {obstacle} held") as process:
        snapshot = process.snapshot()
    assert held(snapshot, "sessions").objects == 3 * SESSIONS
    assert held(snapshot, "buffers").objects == 10
    assert (snapshot.lost_bytes, snapshot.problems) == (0, [])


def test_a_buffer_of_stdio_holds_nothing(program):
    with running(program, "held stale_buffer") as process:
        assert held(process.snapshot(), "sessions").objects == SESSIONS


def test_cached_chunks_are_free(program):
    with running(program, "caches") as process:
        snapshot = process.snapshot()
        assert process.figures["allocated"] > MB
    assert snapshot.heaps[0].allocated_bytes < 16384
    assert snapshot.lost_bytes == 0


def test_lost_bytes_are_those_of_leak_sanitizer(build, program):
    sanitized = build(SOURCE, "-pthread", "-fsanitize=leak")
    report = subprocess.run([sanitized, *EVERYTHING.split()], capture_output=True, text=True).stderr
    leaked = int(re.search(r"SUMMARY: LeakSanitizer: (\d+) byte", report)[1])
    with running(program, EVERYTHING) as process:
        assert taking.memory(process.pid)["lost_bytes"] == pytest.approx(leaked, rel=0.05)


@pytest.mark.parametrize("flag", ["-s", "-fno-rtti"])
def test_objects_are_named_by_their_classes(build, flag):
    shapes = build("snapshots/shapes.cc", flag)
    with taking.ready([shapes]) as process, taking.in_process(process.pid) as (job, files):
        types = job.run(files).snapshot.types
    found = {each.name: (each.objects, each.role) for each in types}
    assert found["geometry::Circle"] == (3000, Role.OWN)
    assert found["geometry::Polygon<int>"] == (2000, Role.OWN)
    assert found["std::shared_ptr<geometry::Label>"] == (1000, Role.OWN)
    assert found["std::runtime_error"] == (1000, Role.BUILTIN)


@pytest.mark.parametrize(
    ("step", "setting"),
    [
        ("threads", "MALLOC_ARENA_MAX=2"),
        ("untrimmed", "MALLOC_TRIM_THRESHOLD_=131072"),
    ],
)
def test_the_setting_that_is_advised_helps(program, step, setting):
    with running(program, step) as process:
        (before,) = process.snapshot().heaps
    assert setting in before.remedy
    with running(program, step, env=os.environ | dict([setting.split("=", 1)])) as process:
        (after,) = process.snapshot().heaps
    assert after.free_bytes < before.free_bytes * 0.9


def test_smaller_caches_are_advised_where_trimming_cannot_reach(program):
    tunable = "glibc.malloc.tcache_count=1"
    with running(program, "caches trim") as process:
        (before,) = process.snapshot().heaps
    assert f"GLIBC_TUNABLES={tunable}" in before.remedy
    with running(program, "caches trim", env=os.environ | {"GLIBC_TUNABLES": tunable}) as process:
        (after,) = process.snapshot().heaps
    assert after.free_bytes < before.free_bytes * 0.9


@pytest.mark.parametrize(("step", "helps"), [("holes", True), ("crumbs", False)])
def test_trimming_is_advised_only_where_it_helps(program, step, helps):
    with running(program, step) as process:
        (before,) = process.snapshot().heaps
        process.do("trim")
        (after,) = process.snapshot().heaps
    assert ("malloc_trim" in before.remedy) == helps
    assert (after.free_bytes < before.free_bytes / 2) == helps


def test_newer_blocks_are_told_from_free_ones(program):
    with running(program, "held holes") as process, process.target() as target:
        (heap,) = glibc.read_heaps(target)
        variable = target.modules[0].address_of("sessions")
        process.do("held")
        target.memory.refresh()
        blocks = [target.memory.word(variable)]
        while len(blocks) < 20:
            blocks.append(target.memory.word(blocks[-1]))
        assert not set(blocks) & set(heap.addresses.tolist())
        assert set(map(heap.size_now, blocks)) == {104}
        process.do("dropped")
        # The first seven go to the tcache, whose key is known only once it has been seen.
        assert set(map(heap.size_now, blocks[7:])) == {0}
        (heap,) = glibc.read_heaps(target)
        assert set(map(heap.size_now, blocks)) == {0}


def test_the_walk_goes_on_after_the_header_that_it_stands_on_has_gone(program):
    with running(program, "held holes") as process, process.target() as target:
        read_into, steps = target.memory.read_into, ["dropped", "blobs"]

        def read_and_change(values, address):
            read_into(values, address)
            while steps and target.memory.region_at(address).path == "[heap]":
                process.do(steps.pop(0))

        target.memory.read_into = read_and_change
        (heap,) = glibc.read_heaps(target)
    assert not steps
    assert (heap.sizes == 4016).sum() == 16 * MB // 4000 // 50


def test_a_mapped_block_that_realloc_has_just_moved_is_found(program):
    with running(program, "mapped") as process, process.target() as target:
        refresh, steps = target.memory.refresh, ["regrown"]

        def refresh_and_change():
            refresh()
            while steps:
                process.do(steps.pop())

        target.memory.refresh = refresh_and_change
        (heap,) = glibc.read_heaps(target)
    assert target.problems == []
    assert ((heap.sizes >= MB).sum(), (heap.sizes >= 5 * MB).sum()) == (10, 1)


def test_a_damaged_header_costs_only_its_neighbourhood(program):
    with running(program, "held damaged") as process:
        snapshot = process.snapshot()
    (problem,) = snapshot.problems
    assert "damaged or changed too fast: 224 B of its arenas" in problem
    assert held(snapshot, "sessions").objects == SESSIONS / 2
    assert held(snapshot, DAMAGED).objects == SESSIONS / 2 - 2
    assert snapshot.lost_bytes == 0


def test_scrambled_memory_gives_a_partial_answer(program):
    with running(program, "fast_bins mapped caches") as process:
        read_scrambled(process)


def test_no_page_of_a_forked_process_is_unshared_or_brought_in(program):
    def pages(pid):
        lines = Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()
        lines += Path(f"/proc/{pid}/status").read_text().splitlines()
        return [n for n in lines if n.startswith(("Anonymous", "Pss_Anon", "VmPTE"))]

    with running(program, "held mapped sub_heaps forked") as process:
        # By the end of one round it has run all the code that it runs while it is looked at.
        process.do("nothing")
        while "State:\tS" not in Path(f"/proc/{process.started.pid}/status").read_text():
            time.sleep(0.01)
        before = pages(process.pid)
        assert taking.holder(taking.memory(process.pid), "sessions")["objects"] == SESSIONS
        assert pages(process.pid) == before


@pytest.mark.parametrize(
    ("compiler", "flag", "name"),
    [
        ("musl-gcc", "-pthread", "musl's malloc"),
        ("musl-gcc", "-static", "musl's malloc"),
        ("gcc", "-lmimalloc", "mimalloc"),
        ("gcc", "-ltcmalloc_minimal", "tcmalloc"),
    ],
)
def test_an_allocator_that_is_not_read_is_named(build, compiler, flag, name):
    with running(build(SOURCE, flag, compiler=compiler), "held") as process:
        snapshot = process.snapshot()
    assert snapshot.problems == [f"The heap of {name} is not read, and is counted under other."]
    assert snapshot.parts.other > 4 * MB
    assert not snapshot.lost_bytes


@pytest.mark.long
@pytest.mark.parametrize("version", ["2.17", "2.28", "2.34", "2.39"])
def test_other_versions(build, version):
    root = needs.file(needs.TOOLS / f"glibc{version.replace('.', '')}")
    root /= "x86_64-conda-linux-gnu/sysroot"
    libraries = root / "lib64"
    flags = ["-pthread", f"--sysroot={root}", f"-B{root}/usr/lib64", f"-L{libraries}"]
    flags.append(f"-Wl,--dynamic-linker={libraries}/ld-linux-x86-64.so.2,-rpath={libraries}")
    with running(build(SOURCE, *flags), EVERYTHING) as process:
        snapshot = process.snapshot()
        check_figures(process, snapshot)
    assert snapshot.heaps[0].name == f"glibc {version}"
    assert held(snapshot, "sessions").objects == SESSIONS
