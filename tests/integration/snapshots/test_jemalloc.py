"""The heap of jemalloc, against its own figures."""

import os
import subprocess

import pytest

from ebpfprof.worker.snapshot.native import jemalloc
from tests import needs, profiling
from tests.integration.snapshots import taking
from tests.integration.snapshots.native import MB, SESSIONS, SOURCE, held, read_scrambled, running

LIBRARY = needs.LIBRARIES / "libjemalloc.so.2"
LOST_BYTES = 3000 * 1024 + 2000 * 512 + MB


@pytest.fixture
def preloaded(build):
    def run(steps, options="", library=LIBRARY):
        settings = {"LD_PRELOAD": str(needs.file(library)), "MALLOC_CONF": options}
        return running(build(SOURCE, "-pthread"), steps, env=os.environ | settings)

    return run


def test_totals_holders_and_lost_blocks(preloaded):
    with preloaded("lost held mapped threads") as process:
        snapshot = process.snapshot()
    (heap,) = snapshot.heaps
    assert heap.name.startswith("jemalloc 5.")
    assert heap.allocated_bytes == pytest.approx(process.figures["allocated"], rel=0.05)
    sessions = held(snapshot, "sessions")
    assert (sessions.objects, sessions.types[0].name) == (SESSIONS, "112 B block")
    assert (held(snapshot, "buffers").objects, held(snapshot, "buffers").bytes) == (10, 12 * MB)
    assert snapshot.lost_bytes == pytest.approx(LOST_BYTES, rel=0.05)
    assert snapshot.problems == []


def test_without_caches_the_total_is_exact_in_a_stripped_program(build):
    archive = needs.file(needs.LIBRARIES / "libjemalloc_pic.a")
    program = build(SOURCE, "-pthread", "-s", "-u", "mallctl", archive, "-lm", "-lstdc++")
    environment = os.environ | {"MALLOC_CONF": "tcache:false"}
    with running(program, "held fast_bins mapped threads", env=environment) as process:
        (heap,) = process.snapshot().heaps
    assert heap.allocated_bytes == process.figures["allocated"]


def test_cached_blocks_are_free(preloaded):
    with preloaded("caches") as process:
        snapshot = process.snapshot()
    assert snapshot.heaps[0].allocated_bytes < process.figures["allocated"] / 3
    assert snapshot.lost_bytes == 0


def test_newer_blocks_are_told_from_free_ones(preloaded):
    with preloaded("held") as process, process.target() as target:
        (heap,) = jemalloc.read_heaps(target)
        variable = target.modules[0].address_of("sessions")
        head = target.memory.word(variable)
        assert (heap.size_now(head), heap.size_now(head + 16)) == (112, 0)
        process.do("dropped")
        (heap,) = jemalloc.read_heaps(target)
        cached = heap.caches.blocks.tolist()
        assert cached
        assert set(map(heap.size_now, [head, *cached])) == {0}
        process.do("held")
        assert 112 in set(map(heap.size_now, cached))


def test_the_setting_that_is_advised_helps(preloaded):
    with preloaded("holes", "dirty_decay_ms:-1") as process:
        (before,) = process.snapshot().heaps
    assert "MALLOC_CONF=dirty_decay_ms:0" in before.remedy
    with preloaded("holes", "dirty_decay_ms:0") as process:
        (after,) = process.snapshot().heaps
    assert after.free_bytes < before.free_bytes / 2


def test_an_unknown_version_is_refused(preloaded, tmp_path):
    (library := tmp_path / LIBRARY.name).write_bytes(
        needs.file(LIBRARY).read_bytes().replace(b"\x005.3.", b"\x006.0.")
    )
    with preloaded("held", library=library) as process:
        snapshot = process.snapshot()
    assert snapshot.heaps == []
    assert "it is version 6.0." in snapshot.problems[0]


def test_scrambled_memory_gives_a_partial_answer(preloaded):
    with preloaded("held mapped caches") as process:
        read_scrambled(process)


def test_redis_has_lost_nothing(tmp_path):
    socket = tmp_path / "socket"
    command = [needs.tool("redis-server"), "--port", 0, "--unixsocket", socket, "--save", ""]
    with profiling.started(
        [*command, "--enable-debug-command", "yes"], stdout=subprocess.PIPE
    ) as server:
        assert any("ready to accept connections" in line.lower() for line in server.stdout)

        def ask(*words):
            client = [needs.tool("redis-cli"), "-s", socket, *words]
            return subprocess.run(client, capture_output=True, text=True, check=True).stdout

        ask("debug", "populate", "100000", "key", "100")
        used = int(ask("info", "memory").partition("used_memory:")[2].split()[0])
        found = taking.memory(server.pid)
    assert found["parts"]["native_live"] == pytest.approx(used, rel=0.05)
    assert taking.holder(found, "server")["bytes"] > 0.9 * used
    assert (found["lost_bytes"] or 0) < 0.01 * used
