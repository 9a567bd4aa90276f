"""One function allocates and one computes. Prints the collector's own counters and pauses."""

import gc
import os
import sys
import time


class Node:
    def __init__(self):
        self.children = []


def allocate(kept):
    kept.append([Node() for _ in range(16_000)])


def compute(x):
    for _ in range(100_000):
        x = (x * 31 + 7) & 0xFFFFFF
    return x


def log(phase, info):
    if phase == "start":
        pauses.append(-time.monotonic_ns())
    else:
        pauses[-1] += time.monotonic_ns()


pauses, trees = [], []
gc.callbacks.append(log)
for number in range(int(sys.argv[1])):
    allocate(trees)
    compute(number)
gc.disable()
counts = [generation["collections"] for generation in gc.get_stats()]
print(f'{{"counts": {counts}, "pauses": {pauses}}}', flush=True)
os._exit(0)
