"""Pool and arena allocators, which a TOML file declares."""

from ebpfprof.capture.collectors.pools.collector import PoolCollector

COLLECTOR = PoolCollector
