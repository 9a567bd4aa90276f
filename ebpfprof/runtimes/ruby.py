"""CRuby."""

from ebpfprof.runtimes.runtime import Build, Runtime
from ebpfprof.worker.jobs.survey import Clues


class Ruby(Runtime):
    name = "ruby"
    title = "Ruby"
    clues = Clues(marks=("ruby_version",))

    def identify(self, build: Build) -> None:
        text = build.evidence.found["ruby_version"].head
        build.version = text.partition(b"\0")[0][:16].decode(errors="replace")
        build.problem = f"Ruby {build.version} is not supported, so it has native frames only."


RUNTIME = Ruby
