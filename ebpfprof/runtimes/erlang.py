"""Erlang and Elixir, on the BEAM's JIT compiler."""

from ebpfprof.runtimes.jit import JitRuntime
from ebpfprof.worker.jobs.survey import Clues

_RELEASES = range(25, 30)


class Erlang(JitRuntime):
    name, title = "erlang", "Erlang"
    clues = Clues(marks=("erts_garbage_collect", "erl_start"), texts=(rb"Erlang/OTP (\d+)",))
    needs = "`+JPperf map`"
    rewrites = ((r"^\$", ""), (r"-CodeInfoPrologue$", ""))

    @classmethod
    def prepare_command(cls, arguments: list[str], environment: dict[bytes, bytes]) -> None:
        """Each release reads a variable of its own. In ERL_FLAGS it would stop older ones."""
        for release in _RELEASES:
            variable = b"ERL_OTP%d_FLAGS" % release
            if b"+JPperf" not in (given := environment.get(variable, b"")):
                environment[variable] = (b"+JPperf map " + given).strip()


RUNTIME = Erlang
