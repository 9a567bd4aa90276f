"""OCaml. Its frames are native ones, so only its collector needs support."""

from ebpfprof.runtimes.runtime import Build, Runtime
from ebpfprof.worker.jobs.survey import Clues


class OCaml(Runtime):
    name = "ocaml"
    title = "OCaml"
    clues = Clues(
        marks=("caml_alloc_shr",),
        texts=(rb"\0([45]\.\d\d?\.\d)(?:[+~][!-~]*)?\0",),
    )

    def identify(self, build: Build) -> None:
        build.version = build.evidence.texts[0]


RUNTIME = OCaml
