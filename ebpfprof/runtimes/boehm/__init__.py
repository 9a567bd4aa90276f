"""The Boehm-Demers-Weiser garbage collector, under C or any language that uses it."""

from ebpfprof.common.runtimes import FrameNames, Runtime, Signature

RUNTIME = Runtime(
    name="boehm",
    title="Boehm GC",
    signature=Signature(marks=("GC_gcollect",)),
    gc_programs=("on_boehm_request", "on_boehm_object", "on_boehm_marked"),
    frames=FrameNames(functions="GC_", modules=r"libgc\.so"),
)
