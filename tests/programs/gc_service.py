"""Serves requests from a large cache that it renews, so that full collections stall some. It serves
as many as the line that it reads says, and prints its collector's longest pause."""

import gc
import os
import time


class Entry:
    def __init__(self, key):
        self.fields = [key]


def load_page(number):
    cache[number % 150] = [Entry(key) for key in range(2000)]


def handle(number):
    load_page(number)
    return sum(range(300_000))


def log(phase, info):
    if phase == "start":
        pauses.append(-time.monotonic_ns())
    else:
        pauses[-1] += time.monotonic_ns()


cache, pauses = {}, []
for number in range(150):
    load_page(number)
print(flush=True)
requests = int(input())
gc.callbacks.append(log)
for number in range(requests):
    handle(number)
    time.sleep(0.002)
print(max(pauses), flush=True)
os._exit(0)
