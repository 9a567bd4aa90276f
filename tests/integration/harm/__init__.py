"""Programs that a profiler can harm. Under default flags each must end as it does alone."""

import os

ROUNDS = int(os.environ.get("EBPFPROF_HARM_ROUNDS", "1"))
