"""Looking at a forked worker's blocks must cost it no memory."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

from ebpfprof.capture.collectors.heap.allocators import Allocator
from ebpfprof.capture.collectors.heap.fingerprints import inspect
from ebpfprof.capture.collectors.heap.survivors import SURVIVOR, Inspection, SurvivorSet
from tests import profiling
from tests.integration.heap import programs


@pytest.fixture
def worker(build):
    """Its PID and its blocks."""
    with profiling.started([programs.built(build, "harm_forked_heap.c")], **programs.PIPES) as app:
        *addresses, pid = map(int, app.stdout.readline().split())
        blocks = np.zeros(len(addresses), SURVIVOR)
        blocks["address"], blocks["size"] = addresses, 4000
        blocks["allocator"][-3:] = Allocator.MMAP
        yield pid, blocks


def sizes(pid):
    text = Path(f"/proc/{pid}/smaps_rollup").read_text() + Path(f"/proc/{pid}/status").read_text()
    return re.findall(r"(?:Private_Dirty|^Rss|VmPTE):\s+(\d+)", text, re.MULTILINE)


def test_no_page_is_unshared_or_brought_in(worker):
    pid, blocks = worker
    before = sizes(pid)
    seen = inspect(pid, blocks, 0x9E3779B97F4A7C15)
    assert sizes(pid) == before and int(before[1]) < 1000

    filled, untouched = seen.words[:-4], seen.words[-2]
    assert filled.all() and (filled == filled[0, 0]).all() and not untouched.any()
    assert np.flatnonzero(seen.freed).tolist() == [len(blocks) - 4, len(blocks) - 3]
    assert np.flatnonzero(seen.paged_out).tolist() == [len(blocks) - 1]


def test_a_process_that_has_gone_has_freed_nothing(worker):
    _, blocks = worker
    with profiling.started(["true"]) as gone:
        os.waitid(os.P_PID, gone.pid, os.WEXITED | os.WNOWAIT)
        with pytest.raises(OSError):
            inspect(gone.pid, blocks, 1)


def test_a_block_that_is_paged_out_is_neither_freed_nor_confirmed():
    watch, blocks = SurvivorSet(), np.zeros(2, SURVIVOR)
    blocks["key"], blocks["first"], blocks["fingerprinted"] = [1, 2], 7, True
    watch.admit(blocks, 10)
    zeros = np.zeros((2, 8), np.uint32), np.zeros(2, np.uint64), np.zeros(2, np.bool_)
    dead = watch.judge(np.arange(2), Inspection(*zeros, np.array([True, False])), 10**9)
    assert dead.tolist() == [2] and watch.blocks[["key", "passed"]].tolist() == [(1, 0)]
