"""Keeps one object in EVERY, beside churn and a full cache of the same type.

Usage: lines.py KIND CONTAINER EVERY [same] [steps]. With `same`, one line makes all the objects.
With `steps` it handles as many requests as each line of input says, and prints the times between
which the objects that it has kept were made.
"""

import collections
import itertools
import sys
import time

KIND, CONTAINER, EVERY = sys.argv[1], sys.argv[2], int(sys.argv[3])


class Order:
    def __init__(self, number):
        self.number, self.items = number, [0] * 40


def maker(name):
    """Each function stands for a line of its own."""
    made = {
        "Order": "Order(number)",
        "dict": "{'a': 1, 'b': 2, 'c': 3, 'd': 4, 'e': 5}",
        "list": "[number]",
        "str": "'x' * (400 + number % 2)",
        "tuple": "(number,) * 50",
    }[KIND]
    exec(f"def {name}(number):\n    made = {made}\n    return made", globals())
    return globals()[name]


churn, cache, accept = map(
    maker, ["accept"] * 3 if "same" in sys.argv else ["churn", "cache", "accept"]
)
RECENT = collections.deque((cache(number) for number in range(3000)), maxlen=3000)
PENDING = {"list": [], "deque": collections.deque()}.get(CONTAINER, {})


def keep(number, made):
    if CONTAINER in ("list", "deque"):
        PENDING.append(made)
    else:
        PENDING[f"order {number}"] = made


def handle(number):
    churn(number)
    RECENT.append(cache(number))
    if CONTAINER == "passing":
        # The objects of another line go through the same container.
        PENDING[f"order {-number}"] = churn(number)
        PENDING.pop(f"order {20 - number}", None)
    if number % EVERY == 0:
        before = time.monotonic_ns()
        made = accept(number)
        TIMES.append((before, time.monotonic_ns()))
        keep(number, made)


TIMES = collections.deque(maxlen=100)
numbers = itertools.count(1)
if "steps" in sys.argv:
    for line in itertools.chain([3000 * EVERY], sys.stdin):
        TIMES.clear()
        for number in itertools.islice(numbers, int(line)):
            handle(number)
        print(*itertools.chain(*TIMES), flush=True)
else:
    print("ready", flush=True)
    for number in numbers:
        handle(number)
        if number % 97 == 0:
            time.sleep(0.001)
