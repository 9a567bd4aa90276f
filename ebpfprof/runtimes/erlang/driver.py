"""Follows the BEAM's perf map, and tells where its stacks start."""

import re

from ebpfprof.capture.process import procfs
from ebpfprof.capture.runtimes.driver import Instance
from ebpfprof.capture.runtimes.jit import JitDriver


class ErlangDriver(JitDriver):
    def begin(self, instance: Instance) -> None:
        """With frame pointers on, a null frame pointer marks the root of every stack."""
        super().begin(instance)
        modes = re.findall(r"\0-JPperf\0(\w+)", procfs.read(instance.image.any_thread, "cmdline"))
        if modes and modes[-1] not in ("false", "no_fp"):
            self.context.stacks.rooted_at_null.add(instance.image)


DRIVER = ErlangDriver
