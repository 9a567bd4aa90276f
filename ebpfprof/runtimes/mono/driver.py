"""Names Mono's compiled code from its perf map."""

from ebpfprof.capture.runtimes.jit import JitDriver


class MonoDriver(JitDriver):
    rewrites = (
        # One trampoline can be listed under two names, which would look like a reused address.
        (r"^[^:]*$", "(trampoline)"),
        # `int Space.Class:Method (int,string)` is `Space.Class.Method`.
        (r" \([^()]*\)$", ""),
        (r"^(\(wrapper [^)]*\) )?[^\s<]+ (?=\S+:)", r"\1"),
        (":", "."),
    )


DRIVER = MonoDriver
