"""Threads that compete for the GIL, beside threads that wait for other things.

Prints how long the competing ones were neither running nor queued for a CPU.
"""

import ctypes
import sys
import threading
import time

libc, mutex, lock = ctypes.CDLL(None), ctypes.create_string_buffer(64), threading.Lock()
blocked = []


def compete():
    start, used, end = time.monotonic_ns(), running_or_queued(), time.thread_time() + 0.3
    while time.thread_time() < end:
        sum(range(3000))
    blocked.append(time.monotonic_ns() - start - (running_or_queued() - used))


def running_or_queued():
    with open("/proc/thread-self/schedstat") as counters:
        return time.thread_time_ns() + int(counters.read().split()[1])


def want_lock():
    lock.acquire()


def want_mutex():
    libc.pthread_mutex_lock(mutex)


def nap():
    time.sleep(1000)


lock.acquire()
libc.pthread_mutex_lock(mutex)
for body in (want_lock, want_mutex, nap):
    threading.Thread(target=body, daemon=True).start()
print(flush=True)
sys.stdin.readline()
threads = [threading.Thread(target=compete) for _ in range(3)]
for step in (threading.Thread.start, threading.Thread.join):
    for thread in threads:
        step(thread)
print(sum(blocked))
