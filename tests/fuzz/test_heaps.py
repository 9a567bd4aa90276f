"""Snapshots of real processes, read through a `Memory` that returns damaged words.

A fault is an exception, a warning, a hang, much memory, or figures that do not add up.
"""

import contextlib
import itertools
import os
import subprocess
import warnings
from collections import OrderedDict

import msgspec
import numpy as np
import pytest

from ebpfprof.common.snapshots import NO_HOLDER
from ebpfprof.worker.snapshot import targets
from ebpfprof.worker.snapshot.memory import Memory
from ebpfprof.worker.snapshot.readers import TOO_LITTLE_MEMORY
from tests import needs
from tests.fuzz.limits import bounded
from tests.integration.gc.churn import erlang
from tests.integration.runtimes import interpreters
from tests.integration.runtimes.go_programs import build_go
from tests.integration.snapshots import test_jemalloc
from tests.integration.snapshots.native import SOURCE
from tests.integration.snapshots.taking import PROGRAMS, in_process, ready

CPU_SECONDS = 60
MEMORY_BYTES = 1 << 30
HEAPS = ("glibc", "jemalloc", "cpython", "go", "hotspot", "node", "ruby", "erlang")
SHARES = (3e-4, 1e-2, 1e-5, 3e-3, 0.1, 5e-5)
EXTREMES = np.array([0, 1, 2**31 - 1, 2**32 - 1, 2**47 - 8, 2**63 - 1, 2**63, 2**64 - 1], np.uint64)
MIXER = 0x9E3779B97F4A7C15


@pytest.fixture(autouse=True)
def own_caches(monkeypatch):
    """What a reader remembers of a damaged process must not reach other tests."""
    monkeypatch.setattr(targets, "_kept", OrderedDict())
    monkeypatch.setattr(targets, "_binaries", binaries := OrderedDict())
    yield
    for _, descriptors in binaries.values():
        for descriptor in descriptors:
            os.close(descriptor)


@pytest.fixture
def started(build, tmp_path):
    def start(name):
        environment = os.environ.copy()
        match name:
            case "glibc" | "jemalloc":
                command = [build(SOURCE, "-pthread"), "lost", "held", "mapped", "threads"]
                if name == "jemalloc":
                    environment["LD_PRELOAD"] = str(needs.file(test_jemalloc.LIBRARY))
            case "cpython":
                command = [interpreters.python(11), "-S", PROGRAMS / "python_holders.py"]
            case "go":
                command = [build_go("debian", "holders")]
            case "hotspot":
                source = PROGRAMS / "Holders.java"
                subprocess.run([needs.tool("javac"), "-d", tmp_path, source], check=True)
                flags = "-Xmx256m", "-Xlog:disable", "-cp", tmp_path
                command = [needs.tool("java"), *flags, "shop.Holders"]
            case "node":
                command = [needs.tool("node"), "--expose-gc", PROGRAMS / "node/holders.cjs"]
            case "ruby":
                command = [needs.tool("ruby"), PROGRAMS / "holders.rb"]
            case "erlang":
                command = erlang(tmp_path, 25, "main", source=PROGRAMS / "owners.erl")
        return ready(command, env=environment)

    return start


@contextlib.contextmanager
def damaged(seed):
    """Damages a share of the words that are not zero. With an odd seed, others at each read."""
    copy, reads = Memory._copy, itertools.count()
    share = SHARES[seed // 2 % len(SHARES)]

    def copy_damaged(memory, data, address):
        copy(memory, data, address)
        aligned = data[-address % 8 :]
        words = np.frombuffer(aligned[: len(aligned) // 8 * 8], np.uint64)
        salt = (seed << 44) + (address + 7) // 8 + (seed % 2 * next(reads) << 20)
        mixed = (np.arange(len(words), dtype=np.uint64) + np.uint64(salt)) * np.uint64(MIXER)
        mixed = (mixed ^ mixed >> 32) * np.uint64(MIXER)
        if len(at := np.flatnonzero((mixed < np.uint64(share * 2.0**64)) & (words != 0))):
            chance = mixed[at] >> 8
            choices = [
                words[at] ^ np.uint64(1) << chance % 64,
                EXTREMES[chance % len(EXTREMES)],
                words[chance % len(words)],
                ((address + 7 & -8) + 8 * at).astype(np.uint64),
            ]
            words[at] = np.choose((mixed[at] >> 16 & 3).astype(int), choices)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Memory, "_copy", copy_damaged)
        yield


def check(snapshot):
    parts = msgspec.structs.astuple(snapshot.parts)
    assert sum(parts) == snapshot.rss_bytes and min(parts) >= 0
    below = [0] * len(snapshot.holders)
    for number, holder in enumerate(snapshot.holders):
        assert NO_HOLDER <= holder.parent < number
        assert 0 <= holder.untouched_bytes <= holder.bytes
        if holder.parent != NO_HOLDER:
            below[holder.parent] += holder.bytes
    assert all(size <= holder.bytes for size, holder in zip(below, snapshot.holders, strict=True))
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(snapshot), type=type(snapshot))


def fuzzed(process, seeds):
    """The snapshots' problems. A sound one comes first, so that the damage gets further."""
    with in_process(process.pid) as (job, files):
        assert job.run(files).snapshot.heaps
        for seed in seeds:
            with (
                damaged(seed),
                bounded(CPU_SECONDS, MEMORY_BYTES),
                warnings.catch_warnings(action="error"),
            ):
                snapshot = job.run(files).snapshot
            print(f"seed {seed}: {snapshot.cpu_ns // 10**6} ms", *snapshot.problems)
            check(snapshot)
            yield from snapshot.problems


@pytest.mark.parametrize("name", HEAPS)
def test_a_damaged_heap_gives_a_partial_answer(started, name):
    with started(name) as process:
        list(fuzzed(process, [0]))


@pytest.mark.long
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", HEAPS)
def test_no_damage_costs_the_holders_or_much_memory(started, name):
    with started(name) as process:
        problems = list(fuzzed(process, range(int(os.environ.get("EBPFPROF_FUZZ_SEEDS", "48")))))
    assert problems, "the damage never reached a reader"
    assert [each for each in problems if TOO_LITTLE_MEMORY in each or "No holders" in each] == []
