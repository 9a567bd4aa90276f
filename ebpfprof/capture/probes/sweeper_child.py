"""A script: the child of `Sweeper`. Its arguments are the profiler's `sys.path`.

Each message on stdin has a file's number, and its descriptor with pairs of an offset and a
semaphore. A number alone withdraws that file. When stdin ends, so has the profiler.
"""

import contextlib
import os
import socket
import sys

_MOST_BYTES = 1 << 18


def main() -> None:
    profiler, files = socket.socket(fileno=0), dict[int, tuple[int, list[int]]]()
    while (message := socket.recv_fds(profiler, _MOST_BYTES, 1))[0]:
        number, *places = memoryview(message[0]).cast("Q")
        fd, earlier = files.pop(number, (None, []))
        if fd is not None:
            os.close(fd)
        if message[1]:
            files[number] = message[1][0], earlier + places

    sys.path[:0] = sys.argv[1:]
    from ebpfprof.capture.kernel import uprobes

    for fd, places in files.values():
        for offset, semaphore in zip(places[::2], places[1::2], strict=True):
            with contextlib.suppress(OSError):
                at = uprobes.Breakpoint(offset, semaphore, 0)
                os.close(uprobes.open_pmu_event(uprobes.path_of(fd), at, False, os.getpid()))
        os.close(fd)


if __name__ == "__main__":
    main()
