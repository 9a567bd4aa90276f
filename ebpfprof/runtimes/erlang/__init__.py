"""Erlang and Elixir, on the BEAM's JIT compiler."""

from ebpfprof.common.runtimes import CodeMoving, Environment, Runtime, Signature

COLLECTOR, LOOKUP = "garbage_collect", "erts_lookup_function_info"
_RELEASES = range(25, 30)


def _ask_for_perf_map(environment: Environment) -> None:
    """Each release reads a variable of its own. In ERL_FLAGS, the flag would stop older ones."""
    for release in _RELEASES:
        variable = b"ERL_OTP%d_FLAGS" % release
        if b"+JPperf" not in (given := environment.get(variable, b"")):
            environment[variable] = (b"+JPperf map " + given).strip()


RUNTIME = Runtime(
    name="erlang",
    title="Erlang",
    signature=Signature(marks=("beam_normal_exit",), texts=(rb"Erlang/OTP (\d+)",)),
    needs="`+JPperf map`",
    prepare_environment=_ask_for_perf_map,
    launchers=dict.fromkeys(("erl", "escript"), "../erts-*/bin/beam.smp"),
    gc_programs=("on_beam",),
    perf_map_rewrites=((r"^\$", ""), (r"-CodeInfoPrologue$", "")),
    code_moving=CodeMoving(executables=r"beam\.smp", compilers=r"beam\.smp"),
)
