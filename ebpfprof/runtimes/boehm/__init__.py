"""The Boehm-Demers-Weiser garbage collector, under C or any language that uses it."""

from ebpfprof.common.runtimes import FrameNames, Runtime, Signature

RUNTIME = Runtime(
    name="boehm",
    title="Boehm GC",
    signature=Signature(marks=("GC_gcollect",)),
    frames=FrameNames(functions="GC_", modules=r"libgc\.so"),
)
