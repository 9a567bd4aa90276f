"""Serves requests from a large cache that it renews, so that full collections stall some. After a
line of input it renews the cache once, and prints its collector's longest pause."""

import gc
import os
import time


class Entry:
    def __init__(self, key):
        self.fields = [key]


def load_page(number):
    cache[number] = [Entry(key) for key in range(2000)]


def handle(number):
    load_page(number)
    return sum(range(300_000))


def log(phase, info):
    if phase == "start":
        pauses.append(-time.monotonic_ns())
    else:
        pauses[-1] += time.monotonic_ns()


def collection_seconds():
    start = time.process_time()
    gc.collect()
    return time.process_time() - start


cache, pauses = {}, []
# On any machine, a full collection is to take long enough for a finding.
while len(cache) < 100 or collection_seconds() < 0.03:
    for number in range(len(cache), len(cache) + 50):
        load_page(number)
print(flush=True)
input()
gc.callbacks.append(log)
for number in range(len(cache)):
    handle(number)
    time.sleep(0.002)
print(max(pauses), flush=True)
os._exit(0)
