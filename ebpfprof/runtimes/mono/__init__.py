"""Mono. It buffers its perf map, so the newest names come late, at the latest when it exits."""

from ebpfprof.common.runtimes import (
    CodeMoving,
    Environment,
    FrameNames,
    Runtime,
    Signature,
    add_flags,
)

_EXECUTABLES = r"mono(-sgen|-boehm)?"


def _ask_for_perf_map(environment: Environment) -> None:
    add_flags("MONO_ENV_OPTIONS", ["--jitmap"], environment)
    options = [*filter(None, environment.get(b"MONO_DEBUG", b"").split(b","))]
    environment[b"MONO_DEBUG"] = b",".join(dict.fromkeys([*options, b"disable_omit_fp"]))


RUNTIME = Runtime(
    name="mono",
    title="Mono",
    signature=Signature(marks=("mono_jit_init",), texts=(rb"\0(\d\.\d+\.\d+\.\d+)[ \0]",)),
    needs="`--jitmap` and MONO_DEBUG=disable_omit_fp",
    prepare_environment=_ask_for_perf_map,
    frames=FrameNames(modules=r"(lib)?mono(-?sgen)?[-.\d]*(so[.\d]*)?$", stubs=r"\(wrapper "),
    perf_map_rewrites=(
        # One trampoline can be listed under two names, which would look like a reused address.
        (r"^[^:]*$", "(trampoline)"),
        # `int Space.Class:Method (int,string)` is `Space.Class.Method`.
        (r" \([^()]*\)$", ""),
        (r"^(\(wrapper [^)]*\) )?[^\s<]+ (?=\S+:)", r"\1"),
        (":", "."),
    ),
    code_moving=CodeMoving(executables=_EXECUTABLES, compilers=_EXECUTABLES),
)
