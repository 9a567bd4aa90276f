"""A system-wide Linux profiler: CPU, memory and garbage collection of unmodified programs."""
