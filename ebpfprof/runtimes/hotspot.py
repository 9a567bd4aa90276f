"""The HotSpot JVM. Names come from its code cache while it runs, and from its map at its exit."""

from ebpfprof.arrays import U64
from ebpfprof.process import procfs
from ebpfprof.runtimes.jit import JitRuntime
from ebpfprof.runtimes.runtime import Instance
from ebpfprof.worker.jobs.perf_map import NameHotSpotAddresses
from ebpfprof.worker.jobs.survey import Clues

_KEEP_CODE = "-XX:-MethodFlushing"
_NEEDED = ("-XX:+PreserveFramePointer", _KEEP_CODE)
_FLAGS = (
    "-XX:+IgnoreUnrecognizedVMOptions",  # or a JVM older than 16 would refuse the last
    *_NEEDED,
    "-XX:+UnlockDiagnosticVMOptions",
    "-XX:+DumpPerfMapAtExit",
)
_PREFIX = "gHotSpotVM"
_VARIABLES = (
    *("Structs", "StructEntryArrayStride", "Types", "TypeEntryArrayStride"),
    *(f"StructEntry{part}Offset" for part in ("TypeName", "FieldName", "Offset", "Address")),
    *(f"TypeEntry{part}Offset" for part in ("TypeName", "Size")),
)


class HotSpot(JitRuntime):
    name, title = "hotspot", "HotSpot"
    clues = Clues(
        marks=(f"{_PREFIX}Structs",),
        symbols=tuple(_PREFIX + name for name in _VARIABLES),
        texts=(rb"Server VM \((\d+(?:\.\d+)*)",),
    )
    needs = f"`{' '.join(_NEEDED)}`"
    variables = {"JAVA_TOOL_OPTIONS": _FLAGS}  # noqa: RUF012
    writes_snapshots = True
    # `long java.util.Map.get(int)` is `java.util.Map.get`.
    rewrites = ((r"^\S+ ([^\s(]+)\(.*\)$", r"\1"),)

    def begin(self, instance: Instance) -> None:
        """A name is true of other moments only if the JVM never frees compiled code."""
        words = "".join(procfs.read(instance.image.any_thread, f) for f in ("environ", "cmdline"))
        if words.rfind(_KEEP_CODE) > words.rfind("-XX:+MethodFlushing"):
            super().begin(instance)
        elif words:
            instance.problems["frames"] = (
                f"HotSpot's compiled code has no names: start it with {self.needs}."
            )

    def job_on_memory(self, instance: Instance, addresses: U64) -> NameHotSpotAddresses:
        found = (name for name in _VARIABLES if _PREFIX + name in instance.build.evidence.found)
        variables = {name: instance.address(_PREFIX + name) for name in found}
        return NameHotSpotAddresses(variables, addresses, instance.image.id)

    def without_map(self) -> str:
        return (
            "HotSpot's code cache could not be read and it has written no perf map, so its "
            "compiled code has no names: start it with `-XX:+UnlockDiagnosticVMOptions "
            "-XX:+DumpPerfMapAtExit` too and let it exit (Java 16 on)."
        )


RUNTIME = HotSpot
