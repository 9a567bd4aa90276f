"""Node.js."""

from ebpfprof.capture.runtimes.jit import JitRuntime
from ebpfprof.worker.jobs.detect_runtimes import Signature

# Plain --perf-basic-prof would leave a log file in the working directory.
# The second flag gives each interpreted function a copy of the interpreter's entry, with its name.
_FLAGS = ("--perf-basic-prof-only-functions", "--interpreted-frames-native-stack")


class Node(JitRuntime):
    name, title = "node", "Node"
    signature = Signature(marks=("node_module_register",), texts=(rb"/release/v(\d+\.\d+\.\d+)/",))
    needs = f"`{' '.join(_FLAGS)}`"
    variables = {"NODE_OPTIONS": _FLAGS}  # noqa: RUF012
    # `JS:*parse /app/main.js:3:15` is `parse` in /app/main.js, whatever tier compiled it.
    rewrites = (
        (r"^(?:JS|LazyCompile|Function|InterpretedFunction|Script|Eval):[~^+*]?'?", "\t"),
        (r"^\t((?:[gs]et )?\S*) (?:file://)?(.*?)(?::\d+){0,2}$", r"\1\t\2"),
        (r"^\t", "(anonymous)\t"),
    )


RUNTIME = Node
