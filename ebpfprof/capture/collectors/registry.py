"""Finds the collectors: a module or package here names its class `COLLECTOR`."""

import importlib
import pkgutil

from ebpfprof.capture import collectors
from ebpfprof.capture.budget import rank
from ebpfprof.capture.collectors.collector import Collector


def collector_classes() -> list[type[Collector]]:
    """In the order in which they are paid from the budget."""
    found = pkgutil.iter_modules(collectors.__path__, f"{collectors.__name__}.")
    modules = [importlib.import_module(module.name) for module in found]
    classes = [module.COLLECTOR for module in modules if hasattr(module, "COLLECTOR")]
    return sorted(classes, key=lambda kind: rank(kind.name))
