"""Go's heap, against `runtime.MemStats` and what the programs are known to hold."""

import contextlib
import functools
import json

import numpy as np
import pytest

from ebpfprof.common.snapshots import Fate
from ebpfprof.worker.snapshot.memory import Memory
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.runtimes.go_programs import STRIPPED, build_go
from tests.integration.snapshots import taking

RELEASES = ("debian", "current")
PROFILE = ("-tags=profile",)
ORDERS = {
    "main.server.pending": 10_000,
    "main.server.cache": 20_000,
    "main.other.pending": 3000,
    "main.other.cache": 6000,
    # A map has some of its nodes too.
    "main.chain": 30_000,
    "main.recent": 4000,
    "main.counter": 5000,
    "main.main.session.history": 7000,
    "main.main.session.byName": 8000,
    "main.main.backlog": 9000,
}


def line_of(program, mark):
    lines = (PROGRAMS / "go" / program / "main.go").read_text().splitlines()
    (number,) = (n for n, line in enumerate(lines, 1) if line.endswith(f"// line: {mark}"))
    return number


@contextlib.contextmanager
def holders(release, *flags):
    with (
        taking.ready([build_go(release, "holders", *flags)]) as process,
        taking.in_process(process.pid) as (job, files),
    ):
        yield process, job, files


@functools.cache
def snapshot_of(release, *flags):
    """And the program's own count of bytes and objects."""
    with holders(release, *flags) as (process, job, files):
        return job.run(files).snapshot, [int(each) for each in process.first_line.split()]


def holder(snapshot, path):
    paths = {each.path: each for each in snapshot.holders}
    assert path in paths
    return paths[path]


def count(held, name):
    return sum(each.objects for each in held.types if each.name == name)


@pytest.mark.parametrize("flags", [(), STRIPPED], ids=["whole", "stripped"])
@pytest.mark.parametrize("release", RELEASES)
def test_totals_agree_with_memstats(release, flags):
    snapshot, (size, objects) = snapshot_of(release, *flags)
    (heap,) = (each for each in snapshot.heaps if each.name.startswith("Go 1."))
    assert not snapshot.problems
    assert heap.allocated_bytes == pytest.approx(size, rel=0.01)
    assert heap.allocated_objects == pytest.approx(objects, rel=0.01)


@pytest.mark.parametrize("release", RELEASES)
def test_variables_and_fields_are_told_apart(release):
    snapshot, _ = snapshot_of(release)
    assert {path: count(holder(snapshot, path), "main.Order") for path in ORDERS} == ORDERS
    assert count(holder(snapshot, "main.server.events"), "main.Invoice") == 10_000


@pytest.mark.parametrize("flags", [(), STRIPPED], ids=["whole", "stripped"])
@pytest.mark.parametrize("release", RELEASES)
def test_integers_and_dead_stack_slots_hold_nothing(release, flags):
    snapshot, _ = snapshot_of(release, *flags)
    (garbage,) = (each for each in snapshot.holders if each.fate == Fate.GARBAGE)
    assert 4 << 20 <= garbage.bytes < 4.2 * 2**20


@pytest.mark.parametrize("flags", [(), STRIPPED], ids=["whole", "stripped"])
@pytest.mark.parametrize("release", RELEASES)
def test_goroutines_go_by_their_statement(release, flags):
    snapshot, _ = snapshot_of(release, *flags)
    line = line_of("holders", "go")
    held = holder(snapshot, f"goroutines started by main.start main.go:{line}")
    assert count(held, "goroutine") == count(held, "runtime.sudog") == 2000
    (origin,) = (each for each in held.origins if each.type == "goroutine")
    assert (origin.frames[0].function, origin.frames[0].line) == ("main.start", line)


@pytest.mark.parametrize("release", RELEASES)
def test_the_only_line_that_allocates_a_type_is_found_without_a_profile(release):
    snapshot, _ = snapshot_of(release)
    origin = holder(snapshot, "main.server.pending").origins[0]
    assert origin.type == "main.Order"
    assert [(each.function, each.line) for each in origin.frames] == [
        ("main.newOrder", line_of("holders", "order"))
    ]


@pytest.mark.parametrize("release", RELEASES)
def test_the_runtimes_profile_gives_the_callers(release):
    snapshot, _ = snapshot_of(release, *PROFILE)
    held = holder(snapshot, "main.server.pending")
    origin = held.origins[0]
    callers = ["main.newOrder", "main.orders", "main.fill", "main.main"]
    assert [each.function for each in origin.frames[:4]] == callers
    assert origin.frames[0].line == line_of("holders", "order")
    assert held.bytes / 2 < origin.bytes < held.bytes * 2


@pytest.mark.parametrize("release", RELEASES)
def test_a_stripped_program_has_its_holders_apart(release):
    snapshot, _ = snapshot_of(release, *STRIPPED)
    named = {"main.Session.history": 7000, "main.Session.byName": 8000, "main.Server.cache": 6000}
    assert {path: count(holder(snapshot, path), "main.Order") for path in named} == named
    unnamed = [each for each in snapshot.holders if each.path.startswith("main.(variable 0x")]
    assert {count(each, "main.Order") for each in unnamed} >= {10_000, 20_000, 5000}


def test_corrupt_spans_are_left_out_and_owned_up_to(monkeypatch):
    gather = Memory.gather

    def damaged(self, addresses, dtype=np.int64):
        rows = gather(self, addresses, dtype).copy()
        if "elemsize" in (rows.dtype.names or ()):
            rows["elemsize"][::8], rows["npages"][1::8], rows["nelems"][2::8] = 7, -1, 60_000
            rows["specials"] = addresses
        return rows

    monkeypatch.setattr(Memory, "gather", damaged)
    with holders("current") as (process, job, files):
        snapshot = job.run(files).snapshot
    (heap,) = (each for each in snapshot.heaps if each.name.startswith("Go 1."))
    assert 0 < heap.allocated_objects < int(process.first_line.split()[1])
    assert any("spans of Go's heap were corrupt" in each for each in snapshot.problems)


@pytest.mark.parametrize("release", RELEASES)
def test_flipped_bytes_do_no_harm(release, monkeypatch):
    copy, random = Memory._copy, np.random.default_rng(0)

    def flipped(self, data, address):
        copy(self, data, address)
        places = random.integers(len(data), size=random.poisson(len(data) / 2000))
        np.frombuffer(data, np.uint8)[places] = random.integers(256, size=len(places))

    with holders(release, *PROFILE) as (_, job, files):
        assert job.run(files).snapshot.heaps
        monkeypatch.setattr(Memory, "_copy", flipped)
        for _ in range(4):
            snapshot = job.run(files).snapshot
            assert snapshot.heaps or snapshot.problems


def growing_in_shop(release, flags, leak, folder):
    """And how many it keeps in a second."""
    needs.root()
    with taking.ready([build_go(release, "shop", *flags), leak]) as process:
        result = profiling.ebpfprof("leaks", process.pid, "--json", "-o", folder / "profile")
    leaks = json.loads(result.stdout)["leaks"]
    return [each for each in leaks if each["verdict"] == "growing"], int(process.first_line)


@pytest.mark.long
@pytest.mark.parametrize(
    ("release", "flags", "leak", "path"),
    [
        ("current", (), "slice", "main.Server.pending"),
        ("debian", (), "list", "main.Server.latest"),
        ("debian", STRIPPED, "slice", "main.Server.pending"),
        ("current", STRIPPED, "list", "main.Server.latest"),
    ],
)
def test_a_leak_beside_churn_and_a_cache(release, flags, leak, path, tmp_path):
    (found,), rate = growing_in_shop(release, flags, leak, tmp_path)
    assert (found["held_by"], found["type"], found["heap"]) == (path, "main.Order", "managed")
    assert (found["function"], found["line"]) == ("main.(*Server).handle", line_of("shop", "order"))
    assert found["bytes_per_second"] == pytest.approx(rate * 512, rel=0.2)


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_leaked_goroutines(release, tmp_path):
    (found,), rate = growing_in_shop(release, (), "goroutines", tmp_path)
    line = line_of("shop", "go")
    assert found["held_by"] == f"goroutines started by main.(*Server).handle main.go:{line}"
    assert (found["type"], found["line"]) == ("goroutine", line)
    # A stack of 2 KB, a `g` and a `sudog`.
    assert found["bytes_per_second"] == pytest.approx(rate * 2600, rel=0.2)


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_nothing_grows_without_the_leak(release, tmp_path):
    assert growing_in_shop(release, (), "nothing", tmp_path)[0] == []
