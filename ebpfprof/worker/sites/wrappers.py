"""Tells from its code what a frame does with a block that its callee returns.

A wrapper of an allocator passes on a size that it was given, and returns the block. It may check
the block, zero it or put a header before it. The function that fills or stores a block is its site.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from msgspec.structs import replace

from ebpfprof.arch.machine_code import BlockFlow, Fate, Flow, Instruction, SizeSource, machine_code
from ebpfprof.common.arrays import U64
from ebpfprof.common.symbols import BlockUse, Symbol
from ebpfprof.worker.elf.file import ElfFile, unless_corrupt
from ebpfprof.worker.sites.callees import Callees
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.symbolize.symbolizer import Symbolizer

_LONGEST_WRAPPER = 768
_LONGEST_BLIND_WRAPPER = 160
"""If it calls through a pointer, or into another file, which may or may not allocate."""
_MOST_USES = 16
_MOST_NESTED = 4
_SIZES = {
    **dict.fromkeys(("malloc", "mallocx", "zalloc", "valloc", "pvalloc"), (0,)),
    **dict.fromkeys(("malloc_aligned", "zalloc_aligned", "strdup", "strndup"), (0,)),
    **dict.fromkeys(("realloc", "rallocx", "realloc_aligned", "memalign", "aligned_alloc"), (1,)),
    "mmap": (1,),
    "mmap64": (1,),
    "posix_memalign": (2,),
    "mremap": (2,),
    "calloc": (0, 1),
    "reallocarray": (1, 2),
}
_ALLOCATORS = {
    **{p + name: at for p in ("", "je_", "_rjem_", "mi_") for name, at in _SIZES.items()},
    **{new + rest: (0,) for new in ("_Znwm", "_Znam") for rest in ("", "RKSt9nothrow_t")},
}
"""The arguments from which each takes its size."""
_HAS_CONSTANT_BUILT_IN = re.compile(r"\.(constprop|specialized)\.")


class _Call(NamedTuple):
    use: BlockUse
    """By the function that holds the call, and is not inlined."""
    flow: BlockFlow
    allocates: bool
    """The callee is known to be an allocator."""


_readers: "WeakKeyDictionary[Symbolizer, _CallReader]" = WeakKeyDictionary()


def with_block_uses(
    symbolizer: Symbolizer, module_name: str, addresses: U64, chains: list[list[Symbol]]
) -> list[list[Symbol]]:
    """A caller's address is that of the last byte of its call."""
    sources = symbolizer.sources
    if sources.binary is None or sources.runtime_table:
        return chains
    if symbolizer not in _readers:
        _readers[symbolizer] = _CallReader(sources.binary, sources)
    reader, calls = _readers[symbolizer], {}
    for n, address in enumerate(addresses.tolist()):
        if call := unless_corrupt(reader.read, address, len(chains[n]) > 1):
            calls[n] = call
    inlined = {
        n: c for n, c in calls.items() if len(chains[n]) > 1 and (c.allocates or c.flow.checks)
    }
    places = sorted({at for call in inlined.values() for at in _places(call.flow)})
    named = symbolizer.symbols(module_name, np.array(places, np.uint64)) if places else []
    chain_at, chains = dict(zip(places, named, strict=True)), list(chains)
    for n, call in calls.items():
        uses = [call.use] + [BlockUse.UNKNOWN] * (len(chains[n]) - 1)
        if n in inlined:
            uses[1:] = _inlined_uses(chains[n], call, chain_at)
        if any(uses):
            chains[n] = [replace(s, block_use=use) for s, use in zip(chains[n], uses, strict=True)]
    return chains


class _CallReader:
    """Following a call costs ten times as much as naming it, so few calls are followed."""

    def __init__(self, elf: ElfFile, sources: SymbolSources) -> None:
        self._elf, self._sources, self._code = elf, sources, machine_code()
        self._callees = Callees(elf, sources)
        self._known: dict[tuple[int, int], tuple[int, str]] = {}
        self._own_allocators = {
            f.address: name for name in _ALLOCATORS if (f := sources.find(name))
        }
        self._allocating: dict[int, bool] = {}

    def read(self, address: int, has_inlined: bool) -> _Call | None:
        function = self._function_at(address)
        is_small = len(function) <= _LONGEST_WRAPPER
        if not function or not (is_small or has_inlined):
            return None
        if (call := self._code.call_before(self._elf, address + 1)) is None:
            return None
        sizes = _ALLOCATORS.get(self._callee(call)[1], ())
        if not (sizes or (is_small and self._may_allocate(call, function, _MOST_NESTED))):
            return None
        flow = self._follow(function, call)
        use = BlockUse.KEEPS if flow.fates == {Fate.KEPT} else BlockUse.UNKNOWN
        if is_small and flow.fates == {Fate.RETURNED} and self._is_given(function, call, sizes):
            use = BlockUse.PASSES_ON
        return _Call(use, flow, bool(sizes))

    def _may_allocate(self, call: Instruction, caller: range, depth: int) -> bool:
        address, name = self._callee(call)
        if name in _ALLOCATORS:
            return True
        if not address:
            return len(caller) <= _LONGEST_BLIND_WRAPPER
        if address not in self._allocating and depth:
            self._allocating[address], callee = False, self._function_at(address)
            self._allocating[address] = len(callee) <= _LONGEST_WRAPPER and any(
                self._may_allocate(inner, callee, depth - 1)
                and (inner.flow is Flow.JUMP or Fate.RETURNED in self._follow(callee, inner).fates)
                for inner in self._code.transfers(self._elf, callee)
            )
        return self._allocating.get(address, False)

    def _follow(self, function: range, call: Instruction) -> BlockFlow:
        in_slot = self._callee(call)[1].endswith("posix_memalign")
        return self._code.follow_result(self._elf, function, call, self._callee, in_slot)

    def _function_at(self, address: int) -> range:
        return range(*self._sources.extents.around(address) or (0, 0))

    def _is_given(self, function: range, call: Instruction, sizes: tuple[int, ...]) -> bool:
        """A compiler may have made a copy of a wrapper for the one size that it is given."""
        start = np.array([function.start], np.uint64)
        names = (name for table in self._sources.tables() for name in table.names_at(start)[0])
        return any(
            source is SizeSource.GIVEN
            or (source is SizeSource.CONSTANT and any(map(_HAS_CONSTANT_BUILT_IN.search, names)))
            for source in self._code.size_sources(self._elf, function, call, sizes)
        )

    def _callee(self, call: Instruction) -> tuple[int, str]:
        if (key := (call.target, call.slot)) not in self._known:
            address, name = self._callees.of(call) if any(key) else (0, "")
            self._known[key] = address, name or self._own_allocators.get(address, "")
        return self._known[key]


def _places(flow: BlockFlow) -> list[int]:
    return [*sorted(flow.uses)[:_MOST_USES], *flow.checks]


def _inlined_uses(
    chain: list[Symbol], call: _Call, chain_at: dict[int, list[Symbol]]
) -> Iterator[BlockUse]:
    """Inlining hides where a size came from, so it is enough to leave the block to others."""
    shared = {at: _shared_depth(chain, chain_at[at]) for at in _places(call.flow)}
    users = max((depth for at, depth in shared.items() if at in call.flow.uses), default=0)
    checkers = max((shared[at] for at in call.flow.checks), default=0)
    # A function that returns nothing may leave the block in the register for results by chance.
    returned = Fate.RETURNED in call.flow.fates
    taken = bool(users) or call.use is BlockUse.PASSES_ON or (returned and checkers > 1)
    for depth in range(1, len(chain)):
        if depth < users:
            yield BlockUse.KEEPS if call.flow.fates == {Fate.KEPT} else BlockUse.UNKNOWN
        else:
            is_checker = depth == checkers - 1 and depth == len(chain) - 1
            yield BlockUse.PASSES_ON if taken or is_checker else BlockUse.UNKNOWN


def _shared_depth(one: list[Symbol], other: list[Symbol]) -> int:
    """How many of their frames are the same calls."""
    depth = 0
    for mine, theirs in zip(one, other, strict=False):
        if mine.function != theirs.function:
            break
        depth += 1
        if mine.line != theirs.line:
            break
    return depth
