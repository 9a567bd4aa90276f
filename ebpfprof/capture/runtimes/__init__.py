"""Detects language runtimes, and has the base classes for their parts in the root process."""
