"""One run of the profiler: its three processes, from start to report."""
