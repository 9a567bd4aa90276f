"""Reads the heaps of a running process from outside. See docs/snapshots.md."""
