"""Go's heap, against `runtime.MemStats` and what the programs are known to hold."""

import contextlib
import functools

import pytest

from ebpfprof.common.snapshots import Fate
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
def test_an_integer_holds_nothing(release, flags):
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
