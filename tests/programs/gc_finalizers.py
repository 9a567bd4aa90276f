"""Finalizers that raise, and that try to collect within a collection."""

import gc
import os
import sys


class Cycle:
    def __init__(self):
        self.me = self

    def __del__(self):
        gc.collect()
        raise ValueError


raised = []
sys.unraisablehook = lambda _: raised.append(1)
for _ in range(5000):
    Cycle()
gc.collect()
gc.disable()
counts = [generation["collections"] for generation in gc.get_stats()]
print(f'{{"counts": {counts}, "result": {len(raised)}}}', flush=True)
os._exit(0)
