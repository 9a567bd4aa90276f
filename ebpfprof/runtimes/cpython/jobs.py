"""What CPython's walker needs of a binary's code, which may be stripped."""

from collections import Counter
from collections.abc import Sequence
from importlib import import_module

from ebpfprof import arch
from ebpfprof.worker.job import Job
from ebpfprof.worker.jobs.code import CodeObject, LineAt, SymbolizeBytecode

_MAX_LOOP_BYTES = 1 << 20


class LocatePythonLoop(Job[list[tuple[int, int]]]):
    """The start and size of the interpreter's loop, and of its cold part. Files: the binary."""

    urgent = cacheable = True

    def run(self, files: Sequence[int]) -> list[tuple[int, int]]:
        import numpy as np

        from ebpfprof.worker.elf.file import ElfFile
        from ebpfprof.worker.symbolize.sources import SymbolSources
        from ebpfprof.worker.unwind.entries import function_ranges

        elf = ElfFile(files[0])
        if (loop := SymbolSources.of(elf).find("_PyEval_EvalFrameDefault")) is None:
            return []
        code = elf.read(loop.address, min(loop.size, _MAX_LOOP_BYTES))
        starts, ends = function_ranges(elf)
        jumps = import_module(f"{__package__}.{arch.NAME}").jump_targets(code, loop.address)
        # The loop has no tail calls, so a jump out of it leads to a part that the compiler moved.
        targets = np.array([to for to in jumps if not 0 <= to - loop.address < loop.size], "u8")
        nearest = (np.searchsorted(starts, targets, "right") - 1).tolist()
        pairs = zip(nearest, targets, strict=True)
        parts = Counter(at for at, to in pairs if at >= 0 and to < ends[at])
        cold = [(int(starts[at]), int(ends[at] - starts[at])) for at, _ in parts.most_common(1)]
        return [(loop.address, loop.size), *cold]


class SymbolizePython(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.cpython.worker import lines_311

        return lines_311(code.lines, code.first_line)


class SymbolizePython310(SymbolizeBytecode):
    def lines(self, code: CodeObject) -> LineAt:
        from ebpfprof.runtimes.cpython.worker import lines_310

        return lines_310(code.lines, code.first_line)
