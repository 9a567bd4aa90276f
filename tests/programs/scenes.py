"""Spends CPU in each way that a Python stack can be put together. Prints what it measured."""

import asyncio
import ctypes
import json
import os
import random
import sys
import threading
import time


def spin(seconds):
    end = time.thread_time() + seconds
    while time.thread_time() < end:
        sum(range(3000))  # line: spin


def major(seconds):
    spin(3 * seconds)  # line: major


def minor(seconds):
    spin(seconds)


def split(seconds):
    spent = {major: 0.0, minor: 0.0}
    while sum(spent.values()) < seconds:
        piece = random.uniform(0.001, 0.003)
        for caller in spent:
            start = time.thread_time()
            caller(piece)  # line: split
            spent[caller] += time.thread_time() - start
    return spent[major] / sum(spent.values())


def in_first_thread():
    spin(0.06)


def in_second_thread():
    spin(0.06)


def inner_generator():
    for _ in range(10):
        yield spin(0.005)


def outer_generator():
    yield from inner_generator()


def consume():
    for _ in outer_generator():
        pass


async def inner_coroutine():
    for _ in range(10):
        spin(0.003)
        await asyncio.sleep(0)


async def first_task():
    await inner_coroutine()


async def second_task():
    await inner_coroutine()


async def both_tasks():
    await asyncio.gather(first_task(), second_task())


def called_back():
    spin(0.05)
    return 0


def through_c(library):
    ctypes.CDLL(library).call_back(ctypes.CFUNCTYPE(ctypes.c_int)(called_back))


def in_the_kernel():
    with open("/dev/zero", "rb", buffering=0) as zeros:
        buffer, end = bytearray(1 << 20), time.thread_time() + 0.05
        while time.thread_time() < end:
            zeros.readinto(buffer)


def recurse(depth):
    return recurse(depth - 1) if depth else spin(0.03)


class Größe:
    def __init__(self):
        self.計算()

    def 計算(self):
        spin(0.001)


def construct():
    for _ in range(40):
        Größe()


def in_child():
    spin(0.1)


def fork():
    if not (child := os.fork()):
        in_child()
        os._exit(0)
    os.waitpid(child, 0)


def churn():
    """made_N, in line N % 5 + 2 of <file N>, calls witness_(N % 5). Returns the share reused."""
    witnesses, addresses = {"spin": spin}, []
    for number in range(5):
        exec(f"def witness_{number}(): spin(0.0005)", witnesses)
    for number in range(1000, 1400):
        scope, blank = {}, "\n" * (number % 5)
        source = f"def made_{number}():\n{blank} witness_{number % 5}()"
        exec(compile(source, f"<file {number}>", "exec"), witnesses, scope)
        addresses.append(id(scope[f"made_{number}"].__code__))
        scope[f"made_{number}"]()
    return 1 - len(set(addresses)) / len(addresses)


def main(library, seconds):
    measured = {"major": split(float(seconds)), "reused": churn()}  # line: main
    threads = [threading.Thread(target=body) for body in (in_first_thread, in_second_thread)]
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    consume()
    asyncio.run(both_tasks())
    through_c(library)
    in_the_kernel()
    recurse(150)
    construct()
    fork()
    print(json.dumps(measured))


main(*sys.argv[1:])
