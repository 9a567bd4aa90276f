"""Mono. It buffers its map, so the newest names come late, at the latest when it exits."""

from ebpfprof.capture.runtimes.jit import JitRuntime
from ebpfprof.worker.jobs.detect_runtimes import Signature


class Mono(JitRuntime):
    name, title = "mono", "Mono"
    signature = Signature(marks=("mono_jit_init",), texts=(rb"\0(\d\.\d+\.\d+\.\d+)[ \0]",))
    needs = "`--jitmap` and MONO_DEBUG=disable_omit_fp"
    variables = {"MONO_ENV_OPTIONS": ("--jitmap",)}  # noqa: RUF012
    rewrites = (
        # One trampoline can be listed under two names, which would look like a reused address.
        (r"^[^:]*$", "(trampoline)"),
        # `int Space.Class:Method (int,string)` is `Space.Class.Method`.
        (r" \([^()]*\)$", ""),
        (r"^(\(wrapper [^)]*\) )?[^\s<]+ (?=\S+:)", r"\1"),
        (":", "."),
    )

    @classmethod
    def prepare_command(cls, arguments: list[str], environment: dict[bytes, bytes]) -> None:
        super().prepare_command(arguments, environment)
        options = [*filter(None, environment.get(b"MONO_DEBUG", b"").split(b","))]
        environment[b"MONO_DEBUG"] = b",".join(dict.fromkeys([*options, b"disable_omit_fp"]))


RUNTIME = Mono
