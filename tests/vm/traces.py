"""What a profiler could leave behind in the kernel or in a target."""

import ctypes
import os
import time
from pathlib import Path

from ebpfprof.capture.kernel import libbpf


def bpf_objects():
    found = set()
    for kind in ("prog", "map", "link"):
        number = ctypes.c_uint(0)
        while not getattr(libbpf.library(), f"bpf_{kind}_get_next_id")(
            number, ctypes.byref(number)
        ):
            found.add((kind, number.value))
    return found


def changed_code(pid):
    """The files whose code in the process differs from what is on disk."""
    tid = max(map(int, os.listdir(f"/proc/{pid}/task")))
    changed = []
    with open(f"/proc/{tid}/mem", "rb", buffering=0) as memory:
        for line in Path(f"/proc/{tid}/maps").read_text().splitlines():
            span, access, offset, _, _, *path = line.split()
            if "x" in access and path and path[0].startswith("/"):
                start, end = (int(address, 16) for address in span.split("-"))
                with open(path[0], "rb") as file:
                    on_disk = os.pread(file.fileno(), end - start, int(offset, 16))
                if os.pread(memory.fileno(), len(on_disk), start) != on_disk:
                    changed.append(path[0])
    return changed


def eventually_empty(leftovers):
    deadline = time.monotonic() + 60
    while (left := leftovers()) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not left, left
