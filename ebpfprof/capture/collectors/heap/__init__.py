"""The native heap: who allocates, what stays allocated, and the evidence for leaks."""
