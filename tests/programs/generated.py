"""Hot loops of several kinds, entered at several depths of the native stack."""

import ctypes
import os
import sys
import time


def arithmetic(count):
    total = 0
    for number in range(count):
        total = (total * 31 + number) & 0xFFFF
    return total


def containers(count):
    table = {}
    for number in range(count):
        table[f"{number % 7}"] = [number, (number, 0.5 * number)]
        os.getppid()
    return len(table)


def key(number):
    return arithmetic(5) + containers(1)


def called_back():
    return containers(300)


def main(library):
    call_back, end = ctypes.CDLL(library).call_back, time.process_time() + 0.8
    callback = ctypes.CFUNCTYPE(ctypes.c_int)(called_back)
    while time.process_time() < end:
        arithmetic(2000)
        sorted(range(100), key=key)
        max(map(key, range(100)))
        call_back(callback)


main(sys.argv[1])
