"""CPython."""

from ebpfprof.runtimes.runtime import Build, Runtime
from ebpfprof.worker.jobs.survey import Clues


class CPython(Runtime):
    name = "cpython"
    title = "CPython"
    clues = Clues(marks=("_PyRuntime", ".PyRuntime"), symbols=("Py_Version",))

    def identify(self, build: Build) -> None:
        if version := build.evidence.found.get("Py_Version"):
            build.version = ".".join(map(str, version.head[3:0:-1]))
        build.problem = "This CPython is not supported, so it has native frames only."


RUNTIME = CPython
