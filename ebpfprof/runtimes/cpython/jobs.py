"""What CPython's walker needs of a binary's code, which may be stripped."""

from collections.abc import Sequence
from importlib import import_module

from ebpfprof import arch
from ebpfprof.worker.job import Job
from ebpfprof.worker.jobs.code import CodeObject, LineAt, SymbolizeBytecode


class LocatePythonLoop(Job[list[tuple[int, int]]]):
    """The start and size of the interpreter's loop, and of its cold part. Files: the binary."""

    urgent = cacheable = True

    def run(self, files: Sequence[int]) -> list[tuple[int, int]]:
        return list(import_module(f"{__package__}.{arch.NAME}").locate_loop(files[0]))


class SymbolizePython(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.cpython.worker import lines_311

        return lines_311(code.lines, code.first_line)


class SymbolizePython310(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.cpython.worker import lines_310

        return lines_310(code.lines, code.first_line)
