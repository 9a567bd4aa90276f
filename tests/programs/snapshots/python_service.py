"""A busy service with a full cache. It answers each line with the time and the bytes leaked.

One order in 300 is kept: by a global, by a local variable, by a reference count, or not at all.
"""

import collections
import ctypes
import itertools
import sys
import threading
import time

ORDERS_A_SECOND, BATCH, ONE_IN, CACHED = 15_000, 300, 300, 5000
PENDING = []
CACHE = collections.OrderedDict()


class Order:
    __slots__ = ("note", "number", "reply")

    def __init__(self, number):
        self.number, self.note = number + 1000, str(number).ljust(400)


class Request:
    def __init__(self, order):
        self.order, self.context = order, {"request": self, "headers": [str(order.number)]}


class Store:
    def __init__(self):
        self.unsent = {}

    def handle(self, number, keep):
        order = Request(Order(number)).order
        CACHE[number] = order
        if len(CACHE) > CACHED:
            CACHE.popitem(last=False)
        if number % ONE_IN == 0:
            keep(self, Order(number))


class Server:
    def __init__(self):
        self.store = Store()


KEEPERS = {
    "nothing": lambda store, order: None,
    "global": lambda store, order: PENDING.append(order),
    "local": lambda store, order: store.unsent.update({order.number: order}),
    "count": lambda store, order: ctypes.pythonapi.Py_IncRef(ctypes.py_object(order)),
}


def report(progress):
    order = Order(0)
    size = sum(-(-sys.getsizeof(each) // 16) * 16 for each in (order, order.note, order.number))
    print("ready", flush=True)
    for _ in sys.stdin:
        print(time.monotonic(), progress[0] * BATCH // ONE_IN * size, flush=True)


def main(keep):
    server, numbers, progress = Server(), itertools.count(), [0]
    for number in itertools.islice(numbers, 10 * CACHED):
        server.store.handle(number, keep)
    threading.Thread(target=report, args=(progress,), daemon=True).start()
    began = time.monotonic()
    while True:
        for number in itertools.islice(numbers, BATCH):
            server.store.handle(number, keep)
        progress[0] += 1
        time.sleep(max(began + progress[0] * BATCH / ORDERS_A_SECOND - time.monotonic(), 0))


main(KEEPERS[sys.argv[1]])
