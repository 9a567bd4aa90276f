"""Names JIT-compiled code from its process's perf map."""

import os
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

import msgspec

from ebpfprof.common.arrays import I64, U64
from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.job import Job

if TYPE_CHECKING:
    from ebpfprof.worker.symbolize.perf_map import PerfMap

UNKNOWN_CODE = Symbol("[JIT code]", named=False)
REUSED_CODE = Symbol("[reused JIT code]", named=False)
_KEPT_BYTES = 64 << 20
_MAX_KEPT = 256

_maps: dict[int, "PerfMap"] = {}
"""The least recently used first."""

Rewrites = tuple[tuple[str, str], ...]
"""Regular expressions and their replacements, applied in turn. A tab in the result separates the
function from its file."""


class JitSymbols(msgspec.Struct):
    symbols: list[Symbol]
    indexes: I64
    """For each address, its symbol."""


class SymbolizeJit(Job[JitSymbols]):
    """Files: the perf map."""

    key: int
    """Under one key the file only grows."""
    addresses: U64
    since: I64
    """For each address, a size that the file had before the address was first sampled."""
    rewrites: Rewrites

    def run(self, files: Sequence[int]) -> JitSymbols:
        from ebpfprof.worker.symbolize.demangle import limited
        from ebpfprof.worker.symbolize.perf_map import PerfMap

        entries = _maps.pop(self.key, None)
        if entries is None or os.fstat(files[0]).st_size < entries.size:
            entries = PerfMap()
        entries.catch_up(files[0])
        while _maps and (
            len(_maps) >= _MAX_KEPT or sum(kept.nbytes for kept in _maps.values()) > _KEPT_BYTES
        ):
            del _maps[next(iter(_maps))]
        _maps[self.key] = entries
        names, indexes = entries.names(
            files[0], self.addresses, self.since, lambda name: tidied(name, self.rewrites)
        )
        parts = (name.partition("\t") for name in names)
        symbols = [Symbol(limited(function), limited(file) or None) for function, _, file in parts]
        symbols += [REUSED_CODE, UNKNOWN_CODE]
        return JitSymbols(symbols, indexes % len(symbols))


@lru_cache(maxsize=8192)
def tidied(name: str, rewrites: Rewrites) -> str:
    tidy = name.replace("\t", " ")
    for pattern, replacement in rewrites:
        tidy = re.sub(pattern, replacement, tidy)
    return tidy or name
