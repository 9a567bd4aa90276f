"""Names V8's compiled code from its perf map."""

from ebpfprof.capture.runtimes.jit import JitDriver


class NodeDriver(JitDriver):
    # `JS:*parse /app/main.js:3:15` is `parse` in /app/main.js, whatever tier compiled it.
    rewrites = (
        (r"^(?:JS|LazyCompile|Function|InterpretedFunction|Script|Eval):[~^+*]?'?", "\t"),
        (r"^\t((?:[gs]et )?\S*) (?:file://)?(.*?)(?::\d+){0,2}$", r"\1\t\2"),
        (r"^\t", "(anonymous)\t"),
    )


DRIVER = NodeDriver
