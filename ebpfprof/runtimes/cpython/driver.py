"""Checks a CPython build against our offsets, and gives those to the walker."""

import struct

from ebpfprof.capture.context import Context
from ebpfprof.capture.runtimes.driver import Build, Unsupported
from ebpfprof.capture.runtimes.walked import OTHER_LAYOUT, InterpreterDriver
from ebpfprof.common.runtimes import Runtime
from ebpfprof.recording.model import ModuleKind
from ebpfprof.runtimes.cpython.offsets import (
    CONFIRMED,
    DESCRIBED,
    INTERPRETER_SIZE,
    JIT_ENTRY_BYTES,
    OFFSETS,
)
from ebpfprof.worker.jobs.detect_runtimes import Evidence

_GENERATED = {"PY_JIT_CODE": "[JIT code]", "PY_PERF_TRAMPOLINE": "[perf trampoline]"}
_BASIC_SIZE = 32  # tp_basicsize, in a type object
_BYTES_BASIC_SIZE = 33
_DEBUG_COOKIE = b"xdebugpy"
_FINAL_RELEASE = 0xF0


class CPythonDriver(InterpreterDriver):
    walker = "python"
    frame_members = ("loop_start", "cold_start")

    def __init__(self, runtime: Runtime, context: Context) -> None:
        super().__init__(runtime, context)
        names = [_GENERATED[kind] for kind in context.bpf.core.types.enum("python_generated")]
        self._generated_frames = self.invent_frames(names, ModuleKind.INTERPRETER)

    def version(self, evidence: Evidence) -> str | None:
        if (number := evidence.found.get("Py_Version")) and len(number.head) >= 4:
            return ".".join(map(str, number.head[3:0:-1]))
        # Before 3.11 there is only a string. The function is new in 3.10.
        return (
            (evidence.texts[0] or "3.10")
            if "PyAIter_Check" in evidence.found
            else evidence.texts[1]
        )

    def settings(self, build: Build) -> dict[str, int]:
        minor = int(build.version.split(".")[1]) if build.version else 0
        return _settings(build.evidence, minor) | {"generated_frames": self._generated_frames}


def _settings(evidence: Evidence, minor: int) -> dict[str, int]:
    """Raises unless all that the binary says of itself agrees with our offsets."""
    found = evidence.found
    if minor not in OFFSETS or ("Py_Version" in found and found["Py_Version"].head[3] != 3):
        raise Unsupported(f"ebpfprof knows 3.{min(OFFSETS)} to 3.{max(OFFSETS)}")
    if "Py_Version" in found and found["Py_Version"].head[0] < _FINAL_RELEASE:
        raise Unsupported("it is a pre-release")
    if "_Py_DecRefShared" in found:
        raise Unsupported("it is a free-threaded build")
    if "_Py_NegativeRefcount" in found:
        raise Unsupported("it is a debug build")

    def word(symbol: str, offset: int) -> int:
        head = found[symbol].head if symbol in found else b""
        if len(head) < offset + 8:
            raise Unsupported(f"it does not define {symbol}")
        return int(struct.unpack_from("<Q", head, offset)[0])

    offsets = dict(OFFSETS[minor])
    known = [
        (word("PyCode_Type", _BASIC_SIZE), offsets["code_size"]),
        (word("PyUnicode_Type", _BASIC_SIZE), offsets["wide_text"] + 8),
        (word("PyBytes_Type", _BASIC_SIZE), _BYTES_BASIC_SIZE),
    ]
    if minor in CONFIRMED:
        offsets |= {name: word("_PyRuntime", 8 * at) for name, at in DESCRIBED.items()}
        known += [(word("_PyRuntime", 8 * at), offsets[n]) for n, at in CONFIRMED[minor].items()]
        known.append((word("_PyRuntime", 0), int.from_bytes(_DEBUG_COOKIE, "little")))
    if any(said != expected for said, expected in known) or max(offsets.values()) >= 2**16:
        raise Unsupported(OTHER_LAYOUT)
    if minor in CONFIRMED:
        offsets["interpreter_bytes"] = word("_PyRuntime", 8 * INTERPRETER_SIZE) % 2**32
    last_in_frame = max(at for name, at in offsets.items() if name.startswith("frame_"))
    return offsets | {
        "minor": minor,
        "runtime": found["_PyRuntime"].address,
        "runtime_bytes": found["_PyRuntime"].size % 2**32,
        "jit_entry_bytes": JIT_ENTRY_BYTES.get(minor, 0),
        "code_type": found["PyCode_Type"].address,
        "frame_bytes": last_in_frame // 8 * 8 + 8,
    }


DRIVER = CPythonDriver
