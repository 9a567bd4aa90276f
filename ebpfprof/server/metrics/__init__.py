"""The metric families.

Anyone who can reach the port may read them. So a label takes one of a bounded set of values, and
only `most_names` of them, which is `--metrics-functions`, name a function or a pool.
"""

from ebpfprof.analysis.results import Results
from ebpfprof.server.metrics import gc, memory, profiler, time
from ebpfprof.server.metrics.family import Families


def families(results: Results, most_names: int) -> Families:
    yield from time.call_families(results, most_names)
    yield from time.cpu_families(results, most_names)
    yield from gc.gc_families(results)
    yield from memory.heap_families(results)
    yield from memory.leak_families(results)
    yield from memory.pool_families(results, most_names)
    yield from profiler.profiler_families(results)
    yield from memory.target_families(results)
    yield from time.wait_families(results)
