"""OCaml. Its frames are native ones, so only its collector needs support."""

from ebpfprof.capture.runtimes.runtime import Build, Runtime
from ebpfprof.worker.jobs.detect_runtimes import Signature


class OCaml(Runtime):
    name = "ocaml"
    title = "OCaml"
    signature = Signature(
        marks=("caml_alloc_shr",),
        texts=(rb"\0([45]\.\d\d?\.\d)(?:[+~][!-~]*)?\0",),
    )

    def identify(self, build: Build) -> None:
        build.version = build.evidence.texts[0]


RUNTIME = OCaml
