"""Go. Its names and unwind rows come from the binary alone: see `ebpfprof.runtimes.go.pclntab`."""

import re

from ebpfprof.capture.runtimes.runtime import Build, Runtime
from ebpfprof.worker.jobs.detect_runtimes import Signature

_BUILD_INFO = re.compile(rb"\xff Go buildinf:.{19}(?:devel )?go(1\.\d+(?:\.\d+)?)", re.DOTALL)


class Go(Runtime):
    name, title = "go", "Go"
    signature = Signature(marks=(".go.buildinfo", ".gopclntab"))

    def identify(self, build: Build) -> None:
        information = build.evidence.found.get(".go.buildinfo")
        # The version stands in this section since Go 1.18, which also reshaped the function table.
        if information and (match := _BUILD_INFO.match(information.head)):
            build.version = match[1].decode()
        else:
            build.problem = (
                "A Go program is older than Go 1.18, or hides its version, so its frames may lack "
                "names: rebuild it with a current Go."
            )


RUNTIME = Go
