"""Finds the instructions that calls return to, where the end of a tail call can be seen."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ebpfprof.arch.x86_64.disassembly import WORD
from ebpfprof.arch.x86_64.sites.instructions import Flow, decode
from ebpfprof.arch.x86_64.sites.placement import file_offset
from ebpfprof.common.arrays import U64
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.sites import Site
from ebpfprof.worker.symbolize.extents import Extents

MOST_CALLERS = 64
"""Of one function."""
_MOST_DECODED_BYTES = 1 << 20
_CHUNK = 4 << 20
_CALL, _CALL_BYTES = 0xE8, 5


class DirectCalls:
    """Whatever looks like a relative call. Only those that are asked for are decoded."""

    def __init__(self, elf: ElfFile, extents: Extents, wanted: Callable[[U64], U64]) -> None:
        """`wanted` says which of some addresses may be asked for."""
        self._elf, self._extents = elf, extents
        self._calls = [
            (int(address), int(target))
            for addresses, targets in self._scan()
            for kept in [np.isin(targets, wanted(targets))]
            for address, target in zip(addresses[kept], targets[kept], strict=True)
        ]

    def return_sites(self) -> Iterator[tuple[int, Site]]:
        """Each with the call's target. None that a jump leads to as well: that may be hot."""
        callers, room = Counter[int](), _MOST_DECODED_BYTES
        candidates = set(self._calls)
        extents = (self._extents.around(address) for address, _ in self._calls)
        for start, end in sorted(set(filter(None, extents)), key=lambda e: e[1] - e[0]):
            if (room := room - (end - start)) < 0:
                return
            body = decode(self._elf.read(start, end - start), start)
            if any(instruction.flow is Flow.INVALID for instruction in body):
                continue
            joins = {instruction.target for instruction in body}
            for call, after in pairwise(body):
                if (call.address, call.target) not in candidates or after.address in joins:
                    continue
                offset = file_offset(self._elf, after.address)
                if offset and after.probeable and callers[call.target] < MOST_CALLERS:
                    callers[call.target] += 1
                    yield call.target, Site(after.address, offset, after.emulated, -WORD)

    def _scan(self) -> Iterator[tuple[U64, U64]]:
        for segment in self._elf.segments:
            for skip in range(0, segment.size if segment.executable else 0, _CHUNK):
                start = segment.address + skip
                code = np.frombuffer(self._elf.read(start, _CHUNK + _CALL_BYTES - 1), np.uint8)
                at = np.flatnonzero(code[: 1 - _CALL_BYTES] == _CALL)
                distances = code[at[:, None] + np.arange(1, _CALL_BYTES)].view("<i4").ravel()
                addresses = at.astype(np.uint64) + np.uint64(start)
                yield addresses, addresses + (distances.astype(np.int64) + _CALL_BYTES).view("u8")
