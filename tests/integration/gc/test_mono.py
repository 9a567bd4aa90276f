"""Mono's SGen, against its own counters and log."""

import re
import subprocess

import pytest

from ebpfprof.common.units import MILLISECOND
from tests import needs, profiling
from tests.integration.gc import churn
from tests.integration.gc.observing import assert_pauses_match, observe, observe_pauses

LOGGED = {"MONO_LOG_LEVEL": "debug", "MONO_LOG_MASK": "gc", "MONO_GC_PARAMS": "major=marksweep"}


def logged_pauses(log):
    """A major collection that follows a minor one at once is in the same pause."""
    pauses, last = [], None
    for kind, stopped in re.findall(r"GC_(MINOR|MAJOR): .* stw ([\d.]+)ms", log):
        if (kind, last) != ("MAJOR", ("MINOR", stopped)):
            pauses.append(float(stopped) * MILLISECOND)
        last = kind, stopped
    return pauses


@pytest.mark.parametrize("logged", [True, pytest.param(False, marks=pytest.mark.long)])
def test_agrees_with_the_runtime(tmp_path, logged):
    """Without the log, it runs with its default, concurrent collector."""
    needs.file("/usr/lib/debug/usr/bin/mono-sgen")
    log = tmp_path / "log"
    environment = LOGGED | {"MONO_LOG_DEST": str(log)} if logged else {}
    mono = observe_pauses(tmp_path, churn.mono(tmp_path, 120, 0), env=environment)
    assert mono.counts == mono.own["collections"]
    assert mono.heap["allocated_bytes"] == pytest.approx(mono.own["bytes"], rel=0.05)
    assert mono.heap["heap_bytes"] == pytest.approx(mono.own["heap"], rel=0.05)
    assert mono.share_under("managed_space", "Churn.Allocate", "Churn.Compute") >= 0.9
    assert mono.report["gc"][0]["longest_trigger"]["function"] == "Churn.Allocate"
    stacks = mono.folded(profile="managed_space")
    for name, share in (("new Node", 0.8), ("new Byte[]", 0.2)):
        assert profiling.under(stacks, name).total() / stacks.total() == pytest.approx(
            share, abs=0.1
        )
    if logged:
        assert_pauses_match(mono.pauses(), logged_pauses(log.read_text()))


@pytest.mark.long
def test_heap_above_4_gb(tmp_path):
    mono = observe(tmp_path, churn.mono(tmp_path, 1, 4400))
    assert mono.heap["heap_bytes"] == pytest.approx(mono.own["heap"], rel=0.01)
    assert mono.heap["heap_bytes"] > 1 << 32


def test_without_symbols_it_is_not_observed(tmp_path):
    mono, *arguments = churn.mono(tmp_path, 300, 0)
    sections = ["-R", ".gnu_debuglink", "-R", ".note.gnu.build-id"]
    subprocess.run([needs.tool("objcopy"), *sections, mono, tmp_path / "mono"], check=True)
    churn.assert_not_observed(
        observe(tmp_path, [tmp_path / "mono", *arguments]), "mono-runtime-dbg"
    )
