"""Runs native_heap.c, and reads its heap."""

import contextlib
import json

import numpy as np

from ebpfprof.worker.snapshot import readers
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


def read_scrambled(program):
    for seed, share in enumerate([1e-4, 0.01]):
        with program.target() as target:
            scramble(target.memory, seed, share)
            for heap in readers.read_heaps(target)[0]:
                assert (heap.addresses[1:] >= heap.addresses[:-1]).all()


def scramble(memory, seed, share):
    """Flips a bit in a share of the words that are not zero, the same way at each read."""
    copy = memory._copy

    def scrambled(data, address):
        copy(data, address)
        words = np.frombuffer(data[: len(data) // 8 * 8], np.uint64)
        mixed = np.arange(len(words), dtype=np.uint64) + (address // 8 + (seed << 48))
        mixed *= 0x9E3779B97F4A7C15
        mixed = (mixed ^ mixed >> 32) * 0x9E3779B97F4A7C15
        chosen = (mixed < share * 2.0**64) & (words != 0)
        words[chosen] ^= np.uint64(1) << mixed[chosen] % 64

    memory._copy = scrambled
