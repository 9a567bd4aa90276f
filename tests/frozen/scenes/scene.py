import ctypes
import json
import os
import platform
import select
import sys
import threading

libc = ctypes.CDLL(None)


def tell(frame):
    calls = []
    while frame:
        code = frame.f_code
        calls.append([getattr(code, "co_qualname", code.co_name), code.co_filename, frame.f_lineno])
        if code.co_name == "compare":
            calls.append(["qsort_r"])
        frame = frame.f_back
    # Freezing hides the folders of files.
    calls = [call[:1] + [os.path.basename(file) for file in call[1:2]] + call[2:] for call in calls]
    os.write(1, json.dumps({"tid": threading.get_native_id(), "calls": calls}).encode() + b"\n")
    return [0], [], []


def wait():
    select.select(*tell(sys._getframe()))


class Cart:
    @property
    def größe(self):
        return [wait() for _ in range(1)]


def compare(left, right):
    return Cart().größe


def items():
    yield libc.qsort(b"ab", 2, 1, ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 2)(compare))


def recurse(depth):
    return recurse(depth - 1) if depth else next(items())


async def 計算():
    sorted([1], key=lambda _: wait())


print(json.dumps({"threads": 2, "runtime": f"CPython {platform.python_version()}"}), flush=True)
threading.Thread(target=計算().send, args=[None]).start()
recurse(5)
