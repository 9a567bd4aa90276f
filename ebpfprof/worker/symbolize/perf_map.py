"""A perf map: lines of `START SIZE NAME` that a JIT compiler appends as it makes code."""

import os
import re
from collections.abc import Callable

import numpy as np

from ebpfprof.common.arrays import I64, U64
from ebpfprof.worker.elf.file import BadBinary

MAX_BYTES = 256 << 20
MAX_ENTRIES = 1 << 21
MAX_LINE = 4096
MAX_MATCHES = 1 << 18
UNKNOWN, REUSED = -1, -2

_CHUNK = 1 << 20
_ENTRY = re.compile(
    rb"^(?:0x)?0{0,16}([0-9a-fA-F]{1,12}) (?:0x)?0{0,16}([0-9a-fA-F]{1,8}) (?=[^\n])", re.MULTILINE
)


class PerfMap:
    """Keeps where each name is in the file, and reads only those that are asked for."""

    def __init__(self) -> None:
        self.size = 0
        """How many bytes of the file have been parsed."""
        self._entries: I64 = np.zeros((0, 3), np.int64)
        self._in_long_line = False

    @property
    def nbytes(self) -> int:
        return self._entries.nbytes

    def catch_up(self, fd: int) -> None:
        """A last line without its newline is left for later: the writer may be buffering."""
        size = os.fstat(fd).st_size
        if size > MAX_BYTES:
            raise BadBinary(f"it is larger than {MAX_BYTES >> 20} MB")
        # Counting lines is far faster than parsing them.
        chunks = (os.pread(fd, _CHUNK, at) for at in range(self.size, size, _CHUNK))
        self._check_room(sum(chunk.count(b"\n") for chunk in chunks))
        while self.size <= MAX_BYTES and (chunk := os.pread(fd, _CHUNK, self.size)):
            if not (end := chunk.rfind(b"\n") + 1) and len(chunk) < _CHUNK:
                return
            start = chunk.find(b"\n") + 1 if self._in_long_line else 0
            rows = [
                (int(match[1], 16), int(match[2], 16), self.size + match.end())
                for match in _ENTRY.finditer(chunk, start, end)
            ]
            self._check_room(len(rows))
            self._entries = np.concatenate([self._entries, np.array(rows, np.int64).reshape(-1, 3)])
            self._in_long_line = not end
            self.size += end or len(chunk)

    def _check_room(self, more: int) -> None:
        if len(self._entries) + more > MAX_ENTRIES:
            raise BadBinary(f"it has more than {MAX_ENTRIES} entries")

    def names(
        self, fd: int, addresses: U64, since: I64, tidy: Callable[[str], str]
    ) -> tuple[list[str], I64]:
        """Distinct names, and each address's place among them, or UNKNOWN or REUSED.

        An address was first sampled after the file had the size `since`. Of the entries before
        that, the last counts. Entries have no times, so a later one with another name leaves it
        open which of the two a sample belongs to.
        """
        order = np.argsort(addresses)
        pcs, since = addresses[order].astype(np.int64), since[order]
        starts, sizes, offsets = self._entries.T
        firsts, ends = pcs.searchsorted(starts), pcs.searchsorted(starts + sizes)
        matches = np.column_stack((firsts, ends, offsets))[firsts < ends]
        if len(matches) > MAX_MATCHES or (ends - firsts).sum() > 256 * MAX_MATCHES:
            raise BadBinary("too many of its entries overlap")
        numbers: dict[str, int] = {}
        found = np.full(len(pcs), UNKNOWN, np.int64)
        for first, end, offset in matches.tolist():
            line = os.pread(fd, MAX_LINE, offset).partition(b"\n")[0]
            number = numbers.setdefault(tidy(line.decode(errors="replace")), len(numbers))
            own = found[first:end]
            certain = (own == UNKNOWN) | (own == number) | (offset < since[first:end])
            own[:] = np.where(certain, number, REUSED)
        result = np.empty_like(found)
        result[order] = found
        return list(numbers), result
