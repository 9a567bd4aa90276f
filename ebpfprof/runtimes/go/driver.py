"""Reads a Go program's version."""

import re

from ebpfprof.capture.runtimes.driver import Build, Driver
from ebpfprof.worker.jobs.detect_runtimes import Evidence

_BUILD_INFO = re.compile(rb"\xff Go buildinf:.{19}(?:devel )?go(1\.\d+(?:\.\d+)?)", re.DOTALL)


class GoDriver(Driver):
    def version(self, evidence: Evidence) -> str | None:
        """The section has had the version since Go 1.18, which also reshaped the function table."""
        information = evidence.found.get(".go.buildinfo")
        match = _BUILD_INFO.match(information.head) if information else None
        return match[1].decode() if match else None

    def load(self, build: Build) -> None:
        if build.version is None:
            build.problem = (
                "A Go program is older than Go 1.18, or hides its version, so its frames may lack "
                "names: rebuild it with a current Go."
            )


DRIVER = GoDriver
