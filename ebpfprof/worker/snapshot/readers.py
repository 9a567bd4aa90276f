"""Runs the readers of a process's heaps. One that fails costs only its own heap."""

import importlib
import os
import pkgutil
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.snapshot import native
from ebpfprof.worker.snapshot.checks import checked
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.memory import Gone
from ebpfprof.worker.snapshot.target import Target

T = TypeVar("T")

TOO_LITTLE_MEMORY = "the profiler has too little memory for that"


class Listing(NamedTuple):
    heaps: list[Heap]
    failed: bool
    """Some memory, or the heap of one of the process's runtimes, could not be read."""
    read_at_ns: int


def read_heaps(target: Target) -> Listing:
    began = time.monotonic_ns()
    heaps: list[Heap] = []
    for each in (m for m in pkgutil.iter_modules(native.__path__) if not m.name.startswith("_")):
        allocator = importlib.import_module(f"{native.__name__}.{each.name}")
        heaps += _read(target, each.name, partial(allocator.read_heaps, target)) or []
    allocators, failed = heaps.copy(), False
    for name, runtime in all_runtimes().items():
        modules = (module for module in target.modules if name in module.binary.runtimes)
        if (part := runtime.part("heap")) and (module := next(modules, None)):
            found = _read(
                target, runtime.title, partial(part.read_heaps, target, module, allocators)
            )
            heaps, failed = heaps + (found or []), failed or found is None
    if target.memory.residency.unread.size:
        target.problems.append("Some memory is in swap or in a vast mapping, and was not read.")
        failed = True
    return Listing(heaps, failed, (began + time.monotonic_ns()) // 2)


def _read(target: Target, title: str, reader: Callable[[], list[Heap]]) -> list[Heap] | None:
    what = f"The heap of {title} was not read"
    try:
        return attempt(target, what, lambda: list(map(checked, reader())))
    except MemoryError:
        _note(target, what, TOO_LITTLE_MEMORY)
        return None


def attempt(target: Target, what: str, function: Callable[..., T], *arguments: Any) -> T | None:
    """Calls a reader's function. None if it fails."""
    with isolated(target, what):
        return function(*arguments)
    return None


@contextmanager
def isolated(target: Target, what: str) -> Iterator[None]:
    """Turns a failure into a problem of the snapshot."""
    try:
        yield
    except (Gone, MemoryError):
        raise
    except Unreadable as why:
        _note(target, what, str(why))
    except Exception as error:
        if os.environ.get("EBPFPROF_DEBUG"):
            traceback.print_exception(error)
        _note(target, what, f"it is corrupt, or changed too much ({error!r:.100})")


def _note(target: Target, what: str, why: str) -> None:
    if not any(problem.startswith(f"{what}: ") for problem in target.problems):
        target.problems.append(f"{what}: {why}.")
