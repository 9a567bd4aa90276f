"""Reads the machine code of CPython's loop."""

from collections import Counter

from iced_x86 import Decoder

from ebpfprof.runtimes.cpython.worker import PythonHooks
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.symbolize.sources import SymbolSources

_MAX_LOOP_BYTES = 1 << 20


class PythonOnX86(PythonHooks):
    def find_settings(self, series: str, elf: ElfFile, sources: SymbolSources) -> dict[str, int]:
        if (loop := sources.find("_PyEval_EvalFrameDefault")) is None:
            return {}
        start, size = loop.address, loop.size
        found = {"loop_start": start, "loop_size": size}
        code = Decoder(64, elf.read(start, min(size, _MAX_LOOP_BYTES)), ip=start)
        jumps = (each.near_branch_target for each in code if each.is_jcc_near or each.is_jmp_near)
        # The loop has no tail calls, so a jump out of it leads to a part that the compiler moved.
        parts = (sources.extents.around(to) for to in jumps if not 0 <= to - start < size)
        for (cold, end), _ in Counter(filter(None, parts)).most_common(1):
            found |= {"cold_start": cold, "cold_size": end - cold}
        return found


HOOKS = PythonOnX86()
