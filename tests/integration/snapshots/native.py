"""Runs native_heap.c, and reads its heap."""

import contextlib
import json

import numpy as np

from ebpfprof.worker.snapshot.targets import open_target
from tests.integration.snapshots.taking import in_process, ready

SOURCE = "snapshots/native_heap.c"
MB = 1 << 20
SESSIONS = 40000


class Program:
    def __init__(self, process):
        self.started = process
        self.figures = json.loads(process.first_line)
        self.pid = self.figures["pid"]

    def do(self, step):
        print(step, file=self.started.stdin, flush=True)
        self.figures = json.loads(self.started.stdout.readline())

    def snapshot(self):
        """The second of two, so that it tells what is lost."""
        with in_process(self.pid) as (job, files):
            job.run(files)
            return job.run(files).snapshot

    @contextlib.contextmanager
    def target(self):
        with in_process(self.pid) as (job, files):
            yield open_target(job, files)


@contextlib.contextmanager
def running(executable, steps, **how):
    with ready([executable, *steps.split()], **how) as process:
        yield Program(process)


def held(snapshot, path):
    (found,) = (holder for holder in snapshot.holders if holder.path == path)
    return found


def scramble(memory, seed, share):
    """Makes a share of the words that are read in bulk or one by one come out wrong."""
    random, copy = np.random.default_rng(seed), memory._copy

    def scrambled(data, address):
        copy(data, address)
        words = np.frombuffer(data[: len(data) // 8 * 8], np.int64)
        places = random.integers(0, max(len(words), 1), random.binomial(len(words), share))
        words[places] ^= np.int64(1) << random.integers(0, 64, len(places))

    memory._copy = scrambled
