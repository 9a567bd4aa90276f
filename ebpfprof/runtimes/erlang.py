"""Erlang and Elixir, on the BEAM's JIT compiler."""

import contextlib
import os

from ebpfprof.runtimes.jit import JitRuntime
from ebpfprof.worker.jobs.survey import Clues

_RELEASES = range(25, 30)


class Erlang(JitRuntime):
    name, title = "erlang", "Erlang"
    clues = Clues(marks=("beam_normal_exit",), texts=(rb"Erlang/OTP (\d+)",))
    needs = "`+JPperf map`"
    rewrites = ((r"^\$", ""), (r"-CodeInfoPrologue$", ""))

    @classmethod
    def prepare_command(cls, arguments: list[str], environment: dict[bytes, bytes]) -> None:
        """Each release reads a variable of its own. In ERL_FLAGS it would stop older ones."""
        for release in _RELEASES:
            variable = b"ERL_OTP%d_FLAGS" % release
            if b"+JPperf" not in (given := environment.get(variable, b"")):
                environment[variable] = (b"+JPperf map " + given).strip()

    def tick(self, now: int) -> None:
        """Every Erlang process starts with a return address that the VM keeps in a variable."""
        super().tick(now)
        roots = self.host.unwinder.stacks.roots
        for instance in self.code:
            if instance.image not in roots and instance.image.end is None:
                path = f"/proc/{instance.image.any_thread}/mem"
                with contextlib.suppress(OSError, OverflowError), open(path, "rb", 0) as memory:
                    word = os.pread(memory.fileno(), 8, instance.address("beam_normal_exit"))
                    if address := int.from_bytes(word, "little"):
                        roots[instance.image] = (address - 1).to_bytes(8, "little")


RUNTIME = Erlang
