"""Loses one object in EVERY, beside churn and a cache of objects that may look just the same.

Usage: lost_lines.py EVERY CACHED_EVERY CACHE_LENGTH alike|distinct [steps]. With `steps` it
handles as many requests as each line of input says, and prints the times between which the objects
that it has lost were made.
"""

import collections
import ctypes
import itertools
import sys
import time

EVERY, CACHED_EVERY = int(sys.argv[1]), int(sys.argv[2])
RECENT = collections.deque(maxlen=int(sys.argv[3]))
ALIKE = sys.argv[4] == "alike"


def churn(name):
    return name.lower()


def cache(name):
    RECENT.append(name.lower())


def lose(name):
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(name.lower()))


def handle(number):
    name = f"{0 if ALIKE else number:X<300}"
    churn(name)
    if number % CACHED_EVERY == 0:
        cache(name)
    if number % EVERY == 0:
        before = time.monotonic_ns()
        lose(name)
        TIMES.append((before, time.monotonic_ns()))


TIMES = collections.deque(maxlen=100)
numbers = itertools.count()
if "steps" in sys.argv:
    for line in itertools.chain([1000 * EVERY], sys.stdin):
        TIMES.clear()
        for number in itertools.islice(numbers, int(line)):
            handle(number)
        print(*itertools.chain(*TIMES), flush=True)
else:
    print("ready", flush=True)
    for number in numbers:
        handle(number)
        if number % 5 == 0:
            time.sleep(0.002)
