"""Finds the runtimes that we know."""

import functools
import importlib
import pkgutil
from collections.abc import Mapping, Sequence

from ebpfprof import runtimes
from ebpfprof.capture.runtimes.runtime import Runtime


@functools.cache
def runtime_classes() -> dict[str, type[Runtime]]:
    found = pkgutil.iter_modules(runtimes.__path__, f"{runtimes.__name__}.")
    modules = [importlib.import_module(f"{module.name}.runtime") for module in found]
    return {m.RUNTIME.name: m.RUNTIME for m in modules if hasattr(m, "RUNTIME")}


def with_runtime_flags(
    arguments: Sequence[str], environment: Mapping[bytes, bytes]
) -> tuple[list[str], dict[bytes, bytes]]:
    """A command and its environment, with what any runtime in it needs to show its frames."""
    command = list(arguments), dict(environment)
    for kind in runtime_classes().values():
        kind.prepare_command(*command)
    return command
