"""The HotSpot JVM. The kernel names each frame as it samples: see bpf/runtimes/hotspot.h."""

from functools import partial

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature, add_flags

FLAG = "-XX:+PreserveFramePointer"
"""Every JVM from 8u60 on has it, which matters because a JVM refuses a flag that it lacks."""
VARIABLE_PREFIX = "gHotSpotVM"
_VARIABLES = (
    *("Structs", "StructEntryArrayStride", "Types", "TypeEntryArrayStride"),
    *(f"StructEntry{part}Offset" for part in ("TypeName", "FieldName", "Offset", "Address")),
    *(f"TypeEntry{part}Offset" for part in ("TypeName", "Size")),
    *("IntConstants", "IntConstantEntryArrayStride"),
    *(f"IntConstantEntry{part}Offset" for part in ("Name", "Value")),
)

RUNTIME = Runtime(
    name="hotspot",
    title="HotSpot",
    signature=Signature(
        marks=(f"{VARIABLE_PREFIX}Structs",),
        symbols=tuple(VARIABLE_PREFIX + name for name in _VARIABLES),
        texts=(rb"Server VM \((\d+(?:\.\d+)*)",),
    ),
    needs=f"`{FLAG}`",
    prepare_environment=partial(add_flags, "JAVA_TOOL_OPTIONS", [FLAG]),
    opened_libraries={"libjli.so": "../lib/server/libjvm.so"},
    heap_files=r"\.jsa( \(deleted\))?$",
    frames=FrameNames(modules=r"lib(jvm|jli|java)\.so", stubs=r"_\w+_Java$|\w+ Runtime1 stub$"),
    code_moving=CodeMoving(executables="java", compilers=r"libjvm\.so"),
)
