"""Reads the machine code of CPython's loop."""

from collections import Counter
from collections.abc import Iterator

from iced_x86 import Decoder

from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.symbolize.sources import SymbolSources

_MAX_LOOP_BYTES = 1 << 20


def locate_loop(file: int) -> Iterator[tuple[int, int]]:
    sources = SymbolSources.of(elf := ElfFile(file))
    if (loop := sources.find("_PyEval_EvalFrameDefault")) is None:
        return
    yield loop.address, loop.size
    code = Decoder(64, elf.read(loop.address, min(loop.size, _MAX_LOOP_BYTES)), ip=loop.address)
    jumps = (each.near_branch_target for each in code if each.is_jcc_near or each.is_jmp_near)
    # The loop has no tail calls, so a jump out of it leads to a part that the compiler moved.
    parts = (sources.extents.around(to) for to in jumps if not 0 <= to - loop.address < loop.size)
    for (start, end), _ in Counter(filter(None, parts)).most_common(1):
        yield start, end - start
