"""Snapshots of the heaps of the targets that grow."""
