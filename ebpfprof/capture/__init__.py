"""The root process: it owns BPF, the rings and the timing of probes."""
