"""Read-only access to the memory of one image, and never to that of its PID's next owner."""

import os
import time

from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.space import Mapping


def open_memory(image: Image, landmark: Mapping) -> int | None:
    """None unless the process is still the image, which has `landmark` mapped.

    An exit or an exec is reported late, so /proc is asked after the file is open. The descriptor
    stays with that address space: after an exit or an exec it reads nothing.
    """
    tid = image.any_thread
    try:
        memory = os.open(f"/proc/{image.pid}/task/{tid}/mem", os.O_RDONLY)
    except OSError:
        return None
    origins = (m.start - m.offset for m in procfs.executable_mappings(image.pid, tid, 0) if m.inode)
    if landmark.origin in origins:
        elapsed = time.monotonic_ns() - image.start
        if (age := procfs.age_nanoseconds(image.pid)) is not None and age >= elapsed:
            return memory
    os.close(memory)
    return None
