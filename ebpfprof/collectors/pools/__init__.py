"""Pool and arena allocators, which a TOML file declares."""

from ebpfprof.collectors.pools.collector import PoolCollector

COLLECTOR = PoolCollector
