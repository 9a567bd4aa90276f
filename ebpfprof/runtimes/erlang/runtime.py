"""Erlang and Elixir, on the BEAM's JIT compiler."""

import re

from ebpfprof.capture.process import procfs
from ebpfprof.capture.runtimes.jit import JitRuntime
from ebpfprof.capture.runtimes.runtime import Instance
from ebpfprof.worker.jobs.detect_runtimes import Signature

_RELEASES = range(25, 30)


class Erlang(JitRuntime):
    name, title = "erlang", "Erlang"
    signature = Signature(marks=("beam_normal_exit",), texts=(rb"Erlang/OTP (\d+)",))
    needs = "`+JPperf map`"
    rewrites = ((r"^\$", ""), (r"-CodeInfoPrologue$", ""))

    @classmethod
    def prepare_command(cls, arguments: list[str], environment: dict[bytes, bytes]) -> None:
        """Each release reads a variable of its own. In ERL_FLAGS it would stop older ones."""
        for release in _RELEASES:
            variable = b"ERL_OTP%d_FLAGS" % release
            if b"+JPperf" not in (given := environment.get(variable, b"")):
                environment[variable] = (b"+JPperf map " + given).strip()

    def begin(self, instance: Instance) -> None:
        """With frame pointers, both a process and the scheduler's loop start from a null one."""
        super().begin(instance)
        modes = re.findall(r"\0-JPperf\0(\w+)", procfs.read(instance.image.any_thread, "cmdline"))
        if modes and modes[-1] not in ("false", "no_fp"):
            self.context.stacks.rooted_at_null.add(instance.image)


RUNTIME = Erlang
