"""Declarations of pool and arena allocators: the ones that are shipped, and how one is read."""
