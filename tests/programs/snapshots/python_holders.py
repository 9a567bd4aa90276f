"""Holds 1,000 objects of a class in each of the ways that Python has, and prints its figures."""

import asyncio
import collections
import ctypes
import functools
import gc
import json
import sys
import threading
import types
import weakref

COUNT = 1000


def make(name):
    kind = type(name, (), {"__slots__": ("text", "__weakref__")})
    made = [kind() for _ in range(COUNT)]
    for number, each in enumerate(made):
        each.text = f"{name} {number}"
    return made


def module(name, source):
    """As an import does, it moves the module to the end when it has run."""
    made = sys.modules[name] = types.ModuleType(name)
    made.make = make
    exec(source, vars(made))
    sys.modules[name] = sys.modules.pop(name)
    return made


class Server:
    registry = make("InClass")

    def __init__(self):
        self.name = "server"
        self.pending = make("InAttribute")


class Materialised:
    def __init__(self):
        self.sessions = dict(enumerate(make("InInstanceDict")))
        vars(self)["secret key"] = make("UnderData")


class Slotted:
    __slots__ = ("first", "second")


class Cycle:
    def __init__(self):
        self.me = self


def remembering():
    other, seen = 1, make("InClosure")
    return lambda: (other, seen)


def with_default(first, second=2, memo=make("InDefault")):  # noqa: B008
    pass


@functools.lru_cache(maxsize=None)  # noqa: UP033
def unbounded(key):
    return SOURCE.pop()


@functools.lru_cache(maxsize=COUNT)
def bounded(key):
    return SOURCE.pop()


def generate():
    batch = make("InGenerator")
    yield len(batch)


async def consume(started):
    backlog = make("InTask")
    started.set()
    await asyncio.sleep(1e6)
    return backlog


def work(started):
    LOCAL.buffer = make("InThreadLocal")
    LOOP.run_until_complete(consume(started))


SHOP = module("shop", "SETTINGS = make('InPackage')")
PENDING = module("shop.orders", "PENDING = make('InGlobal')").PENDING
SHOP.views = module("shop.views", "from shop import SETTINGS; from shop.orders import PENDING")
sys.modules["shop"] = sys.modules.pop("shop")
server, materialised, slotted = Server(), Materialised(), Slotted()
slotted.second = make("InSlot")
closure = remembering()
QUEUE = collections.deque(make("InDeque"))
SET = set(make("InSet"))
TUPLE = tuple(make("InTuple"))
ORDERED = collections.OrderedDict((f"secret {n}", x) for n, x in enumerate(make("InOrdered")))
for cached, name in ((unbounded, "InCache"), (bounded, "InBoundedCache")):
    SOURCE = make(name)
    for key in range(COUNT):
        cached(key)
del cached
generator = generate()
next(generator)
LOCAL, LOOP, started = threading.local(), asyncio.new_event_loop(), threading.Event()
threading.Thread(target=work, args=(started,), daemon=True).start()
started.wait()
TEXTS = [str(number) * 300 for number in range(100, 100 + COUNT)]


def main():
    batch = make("InFrame")
    # None of these holds the batch, though each is nearer to a global.
    global WEAK, IDS, BY_ID, EMPTIED, DRAINED
    WEAK = [weakref.ref(each) for each in batch]
    IDS, BY_ID = set(map(id, batch)), dict.fromkeys(map(id, batch))
    EMPTIED = [None] * 2 * COUNT + batch
    del EMPTIED[2 * COUNT :]
    DRAINED = collections.deque(batch)
    while DRAINED:
        DRAINED.popleft()

    collections.deque(map(ctypes.pythonapi.Py_IncRef, map(ctypes.py_object, make("Leaked"))), 0)
    gc.collect()
    gc.disable()
    for _ in range(COUNT):
        Cycle()
    counts = collections.Counter(type(each).__name__ for each in gc.get_objects())
    print(json.dumps({"blocks": sys.getallocatedblocks(), "types": counts}), flush=True)
    sys.stdin.read()


main()
