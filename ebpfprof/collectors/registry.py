"""Every collector. A new one is a module, and a line here."""

from ebpfprof.collectors.collector import Collector
from ebpfprof.collectors.cpu import CpuCollector

COLLECTORS: list[type[Collector]] = [
    CpuCollector,
]
