"""The native heap: who allocates, what stays allocated, and the evidence for leaks."""

from ebpfprof.capture.collectors.heap.collector import HeapCollector

COLLECTOR = HeapCollector
