"""Whether the server process can still import modules after it gives up root."""

import os
import sys
from pathlib import Path

from ebpfprof.common import privileges

_PACKAGE = Path(__file__).resolve().parents[1]


def is_readable_by(account: privileges.User | None) -> bool:
    """Checks each of our own files, and each other package by its folder, in a child process.

    Call it before any thread starts.
    """
    roots = [root or "." for root in sys.path if os.path.isdir(root or ".")]
    paths = [os.path.join(root, name) for root in roots for name in (".", *os.listdir(root))]
    for tree in (_PACKAGE, _PACKAGE.parent / "web"):
        for folder, folders, files in os.walk(tree):
            folders[:] = set(folders) - {"__pycache__"}  # Python does without what it cannot read.
            paths += (os.path.join(folder, name) for name in (".", *files))
    if not (child := os.fork()):
        readable = False
        try:
            privileges.become(account)
            readable = all(os.access(path, os.R_OK) for path in paths)
        finally:
            os._exit(not readable)
    return os.waitpid(child, 0)[1] == 0
