"""Go, against runtime.MemStats."""

import itertools

import pytest

from tests.integration.gc import churn
from tests.integration.gc.observing import Pause, assert_pauses_match, observe, observe_pauses

VERSIONS = ["1.19", "latest"]


def by_cycle(pauses, own):
    """The runtime adds up a cycle's pauses: two, and a third where marking had to go on."""

    def grouped(longer):
        rest = iter(pauses)
        cycles = (list(itertools.islice(rest, 2 + longer.count(at))) for at in range(len(own)))
        return [Pause(*map(sum, zip(*cycle, strict=True))) for cycle in cycles]

    extra = len(pauses) - 2 * len(own)
    assert 0 <= extra <= 3
    ways = map(grouped, itertools.combinations_with_replacement(range(len(own)), extra))
    return min(ways, key=lambda way: sum(abs(a.ns - b) for a, b in zip(way, own, strict=True)))


@pytest.mark.parametrize("stripped", [True, pytest.param(False, marks=pytest.mark.long)])
@pytest.mark.parametrize("version", VERSIONS)
def test_agrees_with_the_runtime(tmp_path, version, stripped):
    command = churn.go(tmp_path, version, 60, 0, "stall", stripped=stripped)
    go = observe_pauses(tmp_path, command, env={"GODEBUG": "asyncpreemptoff=1", "GOMAXPROCS": "2"})
    assert go.counts == go.own["collections"]
    assert go.heap["allocated_bytes"] == pytest.approx(go.own["bytes"], rel=0.05)
    assert go.share_under("managed_space", "main.allocate", "main.compute") >= 0.9
    assert go.report["gc"][0]["longest_trigger"]["function"] in ("main.allocate", "main.main")
    cycles = by_cycle(go.pauses(), go.own["pauses"][: go.own["collections"][0]])
    assert_pauses_match(cycles, go.own["pauses"][: len(cycles)])


@pytest.mark.long
@pytest.mark.parametrize("version", VERSIONS)
def test_heap_above_4_gb(tmp_path, version):
    go = observe(tmp_path, churn.go(tmp_path, version, 1, 4400))
    assert go.heap["heap_bytes"] == pytest.approx(go.own["heap"], rel=0.01)
    assert go.heap["heap_bytes"] >= go.heap["live_bytes"] > 1 << 32


def test_an_obfuscated_runtime_is_not_observed(tmp_path):
    program, *arguments = churn.go(tmp_path, "1.19", 200, 0)
    program.write_bytes(program.read_bytes().replace(b"TheWorldWithSema", b"x" * 16))
    churn.assert_not_observed(observe(tmp_path, [program, *arguments]), "without obfuscation")
