"""The kernel interfaces: libbpf, perf events, rings and feature detection."""
