"""The metric families. Each module here has `families(results, settings)`, which yields its own.

Anyone who can reach the port may read them. So a label takes one of a bounded set of values, and
none names a function or a file unless `settings.metrics_functions` asks for it.
"""

from ebpfprof.server.metrics import calls, cpu, gc, heap, pools, profiler, targets, waiting

MODULES = calls, cpu, gc, heap, pools, profiler, targets, waiting
