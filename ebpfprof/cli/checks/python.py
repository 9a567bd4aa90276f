"""The system calls that a Python lacks if it was built against an old C library."""

import os
import signal
import sys

from ebpfprof.capture.kernel.host import Check
from ebpfprof.common.errors import UserError

_NEEDED = ((os, "pidfd_open"), (os, "memfd_create"), (signal, "pidfd_send_signal"))


def check_python() -> str:
    for module, name in _NEEDED:
        if not hasattr(module, name):
            raise UserError(
                f"The Python in {sys.base_prefix} was built without {module.__name__}.{name}, "
                "which recording needs.",
                "Install ebpfprof with the distribution's Python, not with conda's.",
            )
    return sys.version.split()[0]


CHECKS = [Check("Python", check_python)]
