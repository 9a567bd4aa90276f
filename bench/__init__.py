"""Benchmarks, each paired with a peer. `python -m bench` runs them."""
