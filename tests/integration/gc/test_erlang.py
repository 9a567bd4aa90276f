"""The BEAM, started with no flag and attached to, against its own trace and counters."""

import math
import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import pytest

from tests import profiling
from tests.integration.gc import absences, churn
from tests.integration.gc.observing import NO_BUDGET, Observed, assert_pauses_match, observe

RELEASES = [25, 27]
WORD = 8


class Collection(NamedTuple):
    pid: str
    generation: int
    ns: int
    heap_bytes: int


class Beam(Observed):
    def __init__(self, folder, command, flags=NO_BUDGET, **how):
        super().__init__(folder / "gc.prof")
        with (
            absences.recorded() as self.absent,
            profiling.started(command, cwd=folder, stdout=subprocess.PIPE, **how) as vm,
        ):
            assert vm.stdout.readline().strip() == "ready"
            flags = ["--no-web", "--heap", "off", *flags]
            with profiling.attached(self.path, vm.pid, flags=flags) as profile:
                (folder / "go").touch()
                assert vm.wait() == 0
                profile.process.wait()  # A signal now could cut its last names short.
        counters, pids, *rows = (folder / "own").read_text().splitlines()
        self.untraced, self.counted, self.reclaimed = map(int, counters.split())
        self.pids = pids.split()
        self.traced = [Collection(pid, *map(int, rest)) for _, pid, *rest in map(str.split, rows)]

    def usage(self, table):
        (vm,) = self.report["erlang"]
        return {row["name"]: row for row in vm[table]}

    def assert_counts_match(self):
        """Any collections before or after its trace may have been seen or not."""
        assert 0 <= sum(self.counts) - self.counted <= self.untraced
        traced = Counter(collection.generation for collection in self.traced)
        for generation, count in enumerate(self.counts):
            assert abs(count - traced[generation]) <= self.untraced


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    return tmp_path_factory.mktemp("churn")


@pytest.fixture
def beam(tmp_path, compiled):
    def observe(release, *work, **how):
        return Beam(tmp_path, churn.erlang(compiled, release, "observed", *work), **how)

    return observe


def test_pauses_and_words_belong_to_the_allocating_function(beam):
    vm = beam(25, "split", 1000)
    vm.assert_counts_match()
    assert vm.heap["allocated_bytes"] == pytest.approx(vm.reclaimed * WORD, rel=0.05)
    assert vm.share_under("managed_space", "churn:allocate/2", "churn:compute/2") >= 0.9
    stacks = vm.folded(profile="gc_pause")
    assert not profiling.under(stacks, "churn:compute/2")
    assert profiling.under(stacks, "churn:rounds/2", "churn:allocate/2")

    process, function = vm.usage("processes")["split"], vm.usage("functions")["churn:allocate/2"]
    assert process["erlang_pid"] == vm.pids[0]
    assert process["collections"] == sum(each.pid == vm.pids[0] for each in vm.traced)
    assert process["words"] == pytest.approx(1000 * 2000 * 8, rel=0.001)
    assert function["collections"] >= 0.99 * process["collections"]


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_share_of_pause_time(beam, release):
    """Not for a busy host, where one collection that loses the CPU outweighs thousands."""
    vm = beam(release, "split", 3000)
    vm.assert_counts_match()
    assert vm.share_under("gc_pause", "churn:allocate/2", "churn:compute/2") >= 0.9
    assert vm.share_under("managed_space", "churn:allocate/2", "churn:compute/2") >= 0.9


@pytest.mark.parametrize("release", [25, pytest.param(27, marks=pytest.mark.long)])
def test_a_vm_that_erl_starts_is_seen_from_its_first_collection(tmp_path, compiled, release):
    vm = observe(tmp_path, churn.erlang(compiled, release, "counted", "split", 100))
    assert [sum(vm.counts)] == vm.own["counts"]
    assert vm.report["gc"][0]["coverage"] == 1


def test_shares_agree_with_tprof(beam, compiled):
    lines = subprocess.check_output(churn.erlang(compiled, 27, "tprof", 4000), text=True)
    own = {name: int(words) for name, words in map(str.split, lines.splitlines())}
    vm = beam(27, "mix", 4000)
    vm.assert_counts_match()
    process, functions = vm.usage("processes")["mix"], vm.usage("functions")
    assert process["erlang_pid"] == vm.pids[0]
    assert process["words"] == pytest.approx(sum(own.values()), rel=0.01)
    assert len(own) >= 3
    for name, words in own.items():
        ours = functions[name]["words"] / process["words"] if name in functions else 0
        assert ours == pytest.approx(words / sum(own.values()), abs=0.05)


@pytest.mark.parametrize("release", [25, pytest.param(27, marks=pytest.mark.long)])
def test_long_collections_on_dirty_schedulers(tmp_path, compiled, release):
    vm = Beam(tmp_path, churn.erlang(compiled, release, "observed", "grow", 1_500_000))
    vm.assert_counts_match()
    ours, own = vm.pauses(), [collection.ns for collection in vm.traced]
    # Any that are not in the trace came before it or after it.
    runs = [ours[first : first + len(own)] for first in range(len(ours) - len(own) + 1)]
    assert_pauses_match(min(runs, key=lambda run: math.dist([p.ns for p in run], own)), own)
    process = vm.usage("processes")["grow"]
    assert process["words"] == pytest.approx(3_000_000, rel=0.01)
    assert process["peak_heap_bytes"] == max(collection.heap_bytes for collection in vm.traced)
    assert vm.usage("functions")["churn:conses/2"]["words"] > 0.7 * process["words"]


@pytest.mark.parametrize("release", [pytest.param(25, marks=pytest.mark.long), 27])
def test_binaries_messages_and_short_lives(beam, release):
    """In so small a table, the later processes have slots that were used before."""
    small_table = os.environ | {"ERL_FLAGS": "+P 1024"}
    vm = beam(release, "spawn", 1200, "binaries", 500, "send", 1000, env=small_table)
    processes = vm.usage("processes")
    assert processes["binaries"]["erlang_pid"] == vm.pids[1]
    assert processes["binaries"]["binary_bytes"] == pytest.approx(500 * 100_000, rel=0.05)
    assert processes["binaries"]["words"] * WORD < 500 * 1000
    assert processes["listener"]["words"] == pytest.approx(1000 * 1000, rel=0.05)
    assert processes["send"]["words"] < 10_000
    assert vm.usage("functions")["[not collected]"]["words"] >= 1200 * 100


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_heap_above_4_gb(beam, release):
    vm = beam(release, "reserve", 600_000_000)
    own = max(collection.heap_bytes for collection in vm.traced)
    assert vm.usage("processes")["reserve"]["peak_heap_bytes"] == own > 1 << 32


@pytest.mark.long
@pytest.mark.parametrize("release", RELEASES)
def test_windows_add_up_to_what_was_reclaimed(beam, release):
    vm = beam(release, "mix", 100_000, flags=())
    assert vm.report["gc"][0]["coverage"] < 0.9
    # The VM's counters are read in windows only, so the stretch after the last one is missing.
    assert vm.heap["allocated_bytes"] == pytest.approx(vm.reclaimed * WORD, rel=0.15)


def test_a_vm_with_another_layout_is_not_observed(tmp_path, compiled):
    """OTP 25, which claims to be 27."""
    command = churn.erlang(compiled, 25, "observed", "split", 100)
    (programs,) = Path("/usr/lib/erlang").glob("erts-*/bin")
    copy = shutil.copytree(programs, tmp_path / "bin")
    patched = (copy / "beam.smp").read_bytes().replace(b"Erlang/OTP 25", b"Erlang/OTP 27")
    (copy / "beam.smp").write_bytes(patched)
    home = {"ROOTDIR": "/usr/lib/erlang", "BINDIR": str(copy), "EMU": "beam", "PROGNAME": "erl"}
    vm = Beam(tmp_path, [copy / "erlexec", *command[1:]], env=home | {"HOME": str(tmp_path)})
    churn.assert_not_observed(vm, "install Erlang/OTP 25 or 27")
