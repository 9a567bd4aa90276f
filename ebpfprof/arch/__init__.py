"""One package for each processor."""
