"""Node.js."""

from functools import partial

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature, add_flags

# Plain --perf-basic-prof would leave a log file in the working directory.
# The second flag gives each interpreted function a copy of the interpreter's entry, with its name.
FLAGS = ("--perf-basic-prof-only-functions", "--interpreted-frames-native-stack")

RUNTIME = Runtime(
    name="node",
    title="Node",
    signature=Signature(marks=("node_module_register",), texts=(rb"/release/v(\d+\.\d+\.\d+)/",)),
    needs=f"`{' '.join(FLAGS)}`",
    prepare_environment=partial(add_flags, "NODE_OPTIONS", FLAGS),
    frames=FrameNames(modules=r"(lib)?node[-.\d]*(so[.\d]*)?$"),
    # `JS:*parse /app/main.js:3:15` is `parse` in /app/main.js, whatever tier compiled it.
    perf_map_rewrites=(
        (r"^(?:JS|LazyCompile|Function|InterpretedFunction|Script|Eval):[~^+*]?'?", "\t"),
        (r"^\t((?:[gs]et )?\S*) (?:file://)?(.*?)(?::\d+){0,2}$", r"\1\t\2"),
        (r"^\t", "(anonymous)\t"),
    ),
    code_moving=CodeMoving(
        executables="node(js)?",
        switch=("node_module_register", r"use[-_]largepages(?![=\0 ]off)"),
        hidden_settings=r"--env[-_]file|-config[-_]file|-default[-_]config",
    ),
)
