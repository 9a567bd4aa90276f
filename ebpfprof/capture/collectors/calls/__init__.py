"""`--calls PATTERN`: how often functions are called, for how long, and what they allocate."""

from ebpfprof.capture.collectors.calls.collector import CallCollector

COLLECTOR = CallCollector
