"""Node, against V8's own log."""

import contextlib
import http.client
import json
import re
import subprocess
import time
from pathlib import Path

import pytest

from ebpfprof.common.units import MILLISECOND
from tests import needs, profiling
from tests.integration.gc import churn
from tests.integration.gc.observing import (
    NO_BUDGET,
    Observed,
    assert_pauses_match,
    observe,
    observe_pauses,
)


def own_heap(node):
    return json.loads(re.search(r'\{"heap".*?\}', node.stdout)[0])


def own_log(text):
    lines = [line for line in text.splitlines() if " pause=" in line]
    return [dict(re.findall(r"(\S+)=(\S+)", line)) for line in lines]


def allocated(log):
    before = sum(int(entry["total_size_before"]) for entry in log)
    return before - sum(int(entry["total_size_after"]) for entry in log[:-1])


def serve(folder, kind, requests, flags=NO_BUDGET, young=("--max-semi-space-size=4",)):
    """The profile of a server, and V8's log."""
    needs.root()
    options = ["--trace-gc-nvp", "--allow-natives-syntax", *young]
    command = churn.node(options, kind, source=churn.SOURCES / "server.cjs")
    path, output = folder / "server.prof", folder / "output"
    words = [*profiling.EBPFPROF, "run", "--no-web", "--heap", "off", *flags, "-o", path, "--"]
    with (
        output.open("w") as sink,
        profiling.started(
            [*words, *command], stdout=sink, stderr=subprocess.DEVNULL, env=profiling.ENVIRONMENT
        ) as process,
    ):
        while not (port := re.search(r"port (\d+)\n", output.read_text())):
            assert process.poll() is None
            time.sleep(0.05)
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", int(port[1]))) as client:
            try:
                for _ in range(requests):
                    client.request("GET", "/")
                    assert client.getresponse().read() == b"ok"
            finally:
                client.request("GET", "/quit")
            assert process.wait() == 0
    return Observed(path), own_log(output.read_text())


def assert_blamed(node, log):
    assert node.heap["allocated_bytes"] == pytest.approx(allocated(log), rel=0.05)
    assert_split(node, "managed_space", 0.05)
    assert sum(map(node.share_of_pauses, ("orders", "stock"))) > 0.8


def assert_split(node, profile, within):
    stacks = node.folded(profile=profile)
    orders, stock = (profiling.under(stacks, name).total() for name in ("orders", "stock"))
    assert orders + stock > 0.9 * stacks.total()
    assert orders / (orders + stock) == pytest.approx(0.75, abs=within)


@pytest.mark.parametrize(("kind", "requests"), [("old", 1200), ("large", 300)])
def test_a_servers_bytes_and_pauses_are_blamed_on_what_allocates(tmp_path, kind, requests):
    assert_blamed(*serve(tmp_path, kind, requests))


def test_pauses_between_requests_are_shared_by_bytes(tmp_path):
    """V8 schedules a collection when the young space is 80% full. If a request fills the rest
    first, its own stack is the trigger, and that is mostly `stock`, which comes last. So the space
    is large, and only the pauses that got the stack of an allocation sample are compared."""
    young = "--min-semi-space-size=8", "--max-semi-space-size=8"
    node, log = serve(tmp_path, "young", 5000, young=young)
    assert_blamed(node, log)
    sampled = "v8::internal::SemiSpaceNewSpace::AddFreshPage"
    orders, stock = (node.share_of_pauses(name, sampled) for name in ("orders", "stock"))
    assert orders + stock > 0.5
    assert orders / (orders + stock) == pytest.approx(0.75, abs=0.1)


def test_collections_for_buffers_are_not_blamed_on_the_heaps_allocation(tmp_path):
    node, log = serve(tmp_path, "buffers", 600)
    assert sum(entry["gc"] == "mc" for entry in log) >= 5
    pauses = node.report["gc"][1]["pause_ns"]
    stacks = profiling.under(
        node.folded(profile="gc_pause"), "v8::internal::Heap::ReportExternalMemoryPressure"
    )
    assert stacks.total() > 0.5 * pauses


@pytest.mark.long
def test_windows_keep_a_servers_split_and_total(tmp_path):
    node, log = serve(tmp_path, "young", 8000, flags=())
    assert node.heap["allocated_bytes"] == pytest.approx(allocated(log), rel=0.25)
    assert_split(node, "managed_space", 0.1)


def test_agrees_with_the_runtime(tmp_path):
    command = churn.node(["--trace-gc-nvp", "--max-semi-space-size=4"], 300, 0)
    node = observe_pauses(tmp_path, command)
    log = own_log(node.stdout)
    assert node.counts == [sum(entry["gc"] == kind for entry in log) for kind in ("s", "mc")]
    assert_pauses_match(node.pauses(), [float(entry["pause"]) * MILLISECOND for entry in log])
    assert node.heap["allocated_bytes"] == pytest.approx(allocated(log), rel=0.05)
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
