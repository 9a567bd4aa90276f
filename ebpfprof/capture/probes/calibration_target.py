"""A script, to be probed by calibration.py: times calls into the code behind descriptor `argv[1]`.

For each line on stdin, the offset of a function, it prints the nanoseconds of one call.
"""

import ctypes
import os
import sys
import time

CALLS, ROUNDS = 40, 4
_SET_DUMPABLE, _SET_SECCOMP, _SET_NO_NEW_PRIVS = 4, 22, 38
_READ_EXECUTE, _PRIVATE = 5, 2


def deny(libc: ctypes.CDLL, number: int) -> None:
    """A seccomp filter that kills for one system call, as an allow-list would."""
    load_number, skip_unless_equal, result = 0x20, 0x15 | 1 << 24, 0x06
    kill, allow = 0x80000000, 0x7FFF0000
    steps = (ctypes.c_uint64 * 4)(
        load_number, skip_unless_equal | number << 32, result | kill << 32, result | allow << 32
    )
    libc.prctl(_SET_DUMPABLE, 0, 0, 0, 0)
    libc.prctl(_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    libc.prctl(_SET_SECCOMP, 2, (ctypes.c_uint64 * 2)(len(steps), ctypes.addressof(steps)), 0, 0)


def main(code_fd: int, denied: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mmap.restype = ctypes.c_void_p
    code = libc.mmap(None, 4096, _READ_EXECUTE, _PRIVATE, code_fd, 0)
    repeat = ctypes.CFUNCTYPE(None, ctypes.c_long, ctypes.c_void_p)(code)
    deny(libc, denied)
    for line in sys.stdin:
        times = []
        for _ in range(ROUNDS):
            start = time.thread_time_ns()
            repeat(CALLS, code + int(line))
            times.append(time.thread_time_ns() - start)
        os.write(1, b"%d\n" % (min(times) // CALLS))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
