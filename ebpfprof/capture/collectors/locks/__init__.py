"""`--locks`: who holds pthread mutexes and rwlocks, and what they allocate meanwhile."""

from ebpfprof.capture.collectors.locks.collector import LockCollector

COLLECTOR = LockCollector
