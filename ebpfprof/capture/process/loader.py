"""Predicts the files that a command will map, so that probes can be in place before it starts.

A wrong guess costs little: a probe on a file that is never mapped does nothing, and a file that
was not foreseen is probed a moment after it is mapped.
"""

import contextlib
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from ebpfprof.arch import ABI
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.capture.process.wrappers import Launch, text_of
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.libraries import Dependencies, ListDependencies

_MAX_FILES = 256


def predict_binaries(launch: Launch, binaries: Binaries, worker: Worker) -> list[Binary]:
    """The executable, then its libraries in the order in which symbols are looked up."""
    executable, variables = binaries.at_path(launch.program), launch.variables
    found = dict.fromkeys([executable] if executable else [])
    work, loader = deque(found), None
    while work and len(found) < _MAX_FILES:
        binary = work.popleft()
        if isinstance(needs := worker.call(ListDependencies(), binary.files[:1]), Failure):
            continue
        names = list(map(os.fsdecode, needs.libraries))
        if binary is executable and needs.interpreter:
            loader = binaries.at_path(os.fsdecode(needs.interpreter))
            preloads = f"{variables.get('LD_PRELOAD', '')} {text_of('/etc/ld.so.preload')}"
            names[:0] = preloads.replace(":", " ").split()
            for runtime in all_runtimes().values():
                for linked, opened in runtime.opened_libraries.items():
                    if linked.encode() in needs.libraries:
                        names.append(os.path.join(os.path.dirname(binary.path), opened))
        for name in names:
            # musl's loader is its C library.
            if loader and "musl" in loader.path and name.startswith("libc."):
                library: Binary | None = loader
            else:
                paths = _candidates(name, binary, needs, variables)
                library = next(filter(None, map(binaries.at_path, paths)), None)
            if library and library not in found:
                found[library] = None
                work.append(library)
    return list(dict.fromkeys([*found, *([loader] if loader else [])]))


def _candidates(
    name: str, user: Binary, needs: Dependencies, variables: dict[str, str]
) -> Iterator[str]:
    if "/" in name:
        yield name
        return
    rpath, runpath = os.fsdecode(needs.rpath), os.fsdecode(needs.runpath)
    for folders in ("" if runpath else rpath, variables.get("LD_LIBRARY_PATH", ""), runpath):
        for folder in filter(None, folders.split(":")):
            origin = os.path.dirname(user.path)
            yield os.path.join(folder.replace("${ORIGIN}", origin).replace("$ORIGIN", origin), name)
    # The cache ends with its paths as plain strings. Those of other architectures are left out.
    with contextlib.suppress(OSError):
        pattern = rb"(?<=\0)(/[^\0]*/" + re.escape(os.fsencode(name)) + rb")(?=\0)"
        for path in re.findall(pattern, Path("/etc/ld.so.cache").read_bytes()):
            if not re.search(ABI.foreign_library, path):
                yield os.fsdecode(path)
    yield from (f"{folder}/{name}" for folder in ABI.library_folders)
