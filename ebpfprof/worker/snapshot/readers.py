"""Runs the readers of a process's heaps. One that fails costs only its own heap."""

import importlib
import os
import pkgutil
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.snapshot import native
from ebpfprof.worker.snapshot.heap import Heap, Unreadable
from ebpfprof.worker.snapshot.memory import Gone
from ebpfprof.worker.snapshot.target import Target


def read_heaps(target: Target) -> tuple[list[Heap], bool]:
    """Also returns whether the process has a runtime whose heap could not be read."""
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
    return heaps, failed


def _read(target: Target, title: str, reader: Callable[[], list[Heap]]) -> list[Heap] | None:
    with isolated(target, f"The heap of {title} was not read"):
        return reader()
    return None


@contextmanager
def isolated(target: Target, what: str) -> Iterator[None]:
    """Turns a failure into a problem of the snapshot."""
    try:
        yield
    except (Gone, MemoryError):
        raise
    except Unreadable as why:
        target.problems.append(f"{what}: {why}.")
    except Exception as error:
        if os.environ.get("EBPFPROF_DEBUG"):
            traceback.print_exception(error)
        target.problems.append(f"{what}: it is corrupt, or changed too much ({error!r:.100}).")
