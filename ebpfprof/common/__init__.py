"""What every process may use. Nothing here knows the rest of the profiler."""
