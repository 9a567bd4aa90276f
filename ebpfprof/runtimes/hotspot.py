"""The HotSpot JVM. It writes its map at its exit, and at each `jcmd PID Compiler.perfmap`."""

from ebpfprof.process import procfs
from ebpfprof.runtimes.jit import JitRuntime
from ebpfprof.runtimes.runtime import Instance
from ebpfprof.worker.jobs.survey import Clues

_KEEP_CODE = "-XX:-MethodFlushing"
_FLAGS = (
    "-XX:+PreserveFramePointer",
    _KEEP_CODE,
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:+DumpPerfMapAtExit",
)


class HotSpot(JitRuntime):
    name, title = "hotspot", "HotSpot"
    clues = Clues(marks=("gHotSpotVMStructs",), texts=(rb"Server VM \((\d+(?:\.\d+)*)",))
    needs = f"`{' '.join(_FLAGS)}`"
    # Without the first, a JVM older than 16 would refuse to start.
    variables = {"JAVA_TOOL_OPTIONS": ("-XX:+IgnoreUnrecognizedVMOptions", *_FLAGS)}  # noqa: RUF012
    writes_snapshots = True
    # `long java.util.Map.get(int)` is `java.util.Map.get`.
    rewrites = ((r"^\S+ ([^\s(]+)\(.*\)$", r"\1"),)

    def begin(self, instance: Instance) -> None:
        """A snapshot is true of other moments only if the JVM never frees compiled code."""
        words = "".join(procfs.read(instance.image.any_thread, f) for f in ("environ", "cmdline"))
        if words.rfind(_KEEP_CODE) > words.rfind("-XX:+MethodFlushing"):
            super().begin(instance)
        elif words:
            instance.problems["frames"] = (
                f"HotSpot's compiled code has no names: start it with {self.needs}, "
                "as `ebpfprof run` does."
            )

    def without_map(self) -> str:
        return (
            "HotSpot has written no perf map, so its compiled code has no names: let it exit, or "
            "run `jcmd PID Compiler.perfmap` as its user, before the recording ends (Java 16 on)."
        )


RUNTIME = HotSpot
