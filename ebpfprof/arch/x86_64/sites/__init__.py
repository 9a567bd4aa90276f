"""Chooses the instructions to probe, and reads what machine code tells about a runtime."""
