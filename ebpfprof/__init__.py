"""A system-wide Linux profiler: CPU, memory and garbage collection of unmodified programs."""

__version__ = "0.1.0"
