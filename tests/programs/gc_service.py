"""Serves requests from a large cache that it renews, so that full collections stall some."""

import os
import sys
import time


class Entry:
    def __init__(self, key):
        self.fields = [key]


def load_page(cache, number):
    cache[number % 100] = [Entry(key) for key in range(2000)]


def handle(cache, number):
    load_page(cache, number)
    return sum(range(300_000))


cache, slowest = {}, 0
for number in range(int(sys.argv[1])):
    start = time.monotonic_ns()
    handle(cache, number)
    slowest = max(slowest, time.monotonic_ns() - start)
print(f'{{"slowest_ns": {slowest}}}', flush=True)
os._exit(0)
