"""`--off-cpu`: where threads sleep, wait for a CPU, and wait for locks."""

from ebpfprof.capture.collectors.off_cpu.collector import OffCpuCollector

COLLECTOR = OffCpuCollector
