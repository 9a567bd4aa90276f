"""Node, against V8's own log."""

import json
import re
from pathlib import Path

import pytest

from ebpfprof.units import MILLISECOND
from tests.gc import churn
from tests.gc.observing import (
    assert_pauses_match,
    observe,
    observe_pauses,
)


def own_heap(node):
    return json.loads(re.search(r'\{"heap".*?\}', node.stdout)[0])


def test_agrees_with_the_runtime(tmp_path):
    command = churn.node(["--trace-gc-nvp", "--max-semi-space-size=4"], 300, 0)
    node = observe_pauses(tmp_path, command)
    lines = [line for line in node.stdout.splitlines() if " pause=" in line]
    log = [dict(re.findall(r"(\S+)=(\S+)", line)) for line in lines]
    assert node.counts == [sum(entry["gc"] == kind for entry in log) for kind in ("s", "mc")]
    assert_pauses_match(node.pauses(), [float(entry["pause"]) * MILLISECOND for entry in log])
    after = [0, *(int(entry["total_size_after"]) for entry in log)]
    grown = sum(
        int(entry["total_size_before"]) - size for entry, size in zip(log, after, strict=False)
    )
    assert node.heap["allocated_bytes"] == pytest.approx(grown, rel=0.05)
    assert node.heap["live_bytes"] == pytest.approx(own_heap(node)["live"], rel=0.1)
    assert node.share_under("managed_space", "allocate", "compute") >= 0.8


@pytest.mark.long
def test_heap_above_4_gb(tmp_path):
    node = observe(tmp_path, churn.node(["--max-old-space-size=6000"], 1, 4200))
    assert node.heap["heap_bytes"] == pytest.approx(own_heap(node)["heap"], rel=0.05)
    assert node.heap["heap_bytes"] >= node.heap["live_bytes"] > 1 << 32


@pytest.mark.long
def test_another_collector_is_not_observed(tmp_path):
    node, *arguments = churn.node([], 300, 0)
    copy = tmp_path / "node"
    copy.write_bytes(Path(node).read_bytes().replace(b"StopObservablePause", b"x" * 19))
    copy.chmod(0o755)
    churn.assert_not_observed(observe(tmp_path, [copy, *arguments]), "install Node 20")
