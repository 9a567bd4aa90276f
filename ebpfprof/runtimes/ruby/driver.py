"""Gives the walker the offsets for a CRuby build."""

from ebpfprof.capture.runtimes.driver import Build, Instance, Unsupported
from ebpfprof.capture.runtimes.walked import InterpreterDriver
from ebpfprof.common.text import c_string
from ebpfprof.worker.jobs.detect_runtimes import Evidence

# From vm_core.h, ractor_core.h and thread_pthread.h.
OFFSETS = {
    "3.1": {
        "frame_bytes": 64,
        "body_lines": 120,
        "body_line_count": 136,
        "body_line_index": 144,
        "short_length_in_flags": True,
        "first_line_is_fixnum": True,
        "gvl": 336,
        "gvl_bytes": 184,
        "gvl_queue": 384,
        "thread_queue_node": 104,
    },
    "3.4": {
        "frame_bytes": 56,
        "body_lines": 112,
        "body_line_count": 128,
        "body_line_index": 136,
        "gvl": 288,
        "gvl_bytes": 96,
        "gvl_queue": 344,
        "thread_queue_node": 72,
    },
}


class RubyDriver(InterpreterDriver):
    walker = "ruby"

    def version(self, evidence: Evidence) -> str:
        return c_string(evidence.found["ruby_version"].head[:16])

    def settings(self, build: Build) -> dict[str, int]:
        if build.series not in OFFSETS:
            raise Unsupported(f"ebpfprof knows {' and '.join(OFFSETS)}")
        platform = build.evidence.found.get("ruby_platform")
        on_musl = platform and "musl" in c_string(platform.head)
        return OFFSETS[build.series] | {"vector_entry_bytes": 8 if on_musl else 16}

    def begin(self, instance: Instance) -> None:
        super().begin(instance)
        self.context.modules.fold_anonymous(instance.image)


DRIVER = RubyDriver
