"""Reads a Go program's version."""

from ebpfprof.capture.runtimes.driver import Build, Driver
from ebpfprof.runtimes.go import version_in
from ebpfprof.worker.jobs.detect_runtimes import Evidence


class GoDriver(Driver):
    def version(self, evidence: Evidence) -> str | None:
        information = evidence.found.get(".go.buildinfo")
        return version_in(information.head) if information else None

    def load(self, build: Build) -> None:
        if build.version is None:
            build.problem = (
                "A Go program is older than Go 1.18, or hides its version, so its frames may lack "
                "names: rebuild it with a current Go."
            )


DRIVER = GoDriver
