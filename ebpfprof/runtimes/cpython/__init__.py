"""CPython. Its frames are walked by bpf/runtimes/cpython.h."""

from ebpfprof.common.runtimes import CodeMoving, FrameNames, Runtime, Signature

RUNTIME = Runtime(
    name="cpython",
    title="CPython",
    signature=Signature(
        marks=("_PyRuntime",),
        symbols=(
            *("Py_Version", "PyCode_Type", "PyBytes_Type", "PyUnicode_Type"),
            *("PyAIter_Check", "_Py_NegativeRefcount", "_Py_DecRefShared"),
        ),
        texts=(rb"(3\.10\.\d\d?)\+?\0", rb"(3\.[789]\.\d\d?)\+?\0"),
    ),
    global_lock="GIL",
    dbg_packages=r"(?:lib)?(python3\.[^-]*)",
    frames=FrameNames(
        modules=r"(lib)?python[-.\d]*(so[.\d]*)?$",
        allocator_wrappers=r"_?(PyMem_Raw|PyObject_)Calloc|_?(PyMem_(Raw)?|PyObject_)Free",
    ),
    code_moving=CodeMoving(executables=r"python[\d.]*[dt]?"),
)
