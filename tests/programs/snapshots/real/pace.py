"""Calls a request handler at a steady rate, as a service's event loop would."""

import itertools
import time


def serve(handle, per_second):
    numbers = itertools.count()
    handle(next(numbers))
    print("ready", flush=True)
    while True:
        for number in itertools.islice(numbers, per_second // 50):
            handle(number)
        time.sleep(0.02)
