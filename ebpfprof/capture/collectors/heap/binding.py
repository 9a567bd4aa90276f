"""Which binary serves a process's `malloc` and `new`, by what the loader has put in the GOT.

That settles preloads, link order and symbol versions. Until a slot has been filled in, the order
of the binaries has to do.
"""

import contextlib
from collections.abc import Mapping

import numpy as np

from ebpfprof.capture.collectors.heap.allocators import Allocator, Provider
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.resident import resident_memory
from ebpfprof.capture.sink import as_text
from ebpfprof.worker.jobs.allocators import MALLOC, NEW, slot_of
from ebpfprof.worker.jobs.sites import Sites

_MOST_SLOTS = 16
_WORDS = {MALLOC: "malloc", NEW: "new"}


class AllocatorBinding:
    def __init__(self, image: Image, providers: Mapping[Binary, Provider]) -> None:
        """The executable comes first."""
        self.image = image
        self._executable = next(iter(providers), None)
        self._providers = {binary: each for binary, each in providers.items() if each.matters}
        self._servers: dict[str, Binary] = {}
        self._unsettled: set[str] = set()
        self._unprobed: set[str] = set()
        """Indirect functions whose resolver chose a function that was not foreseen."""
        for name in _WORDS:
            offering = (binary for binary, each in self._providers.items() if each.offers(name))
            if first := next(offering, None):
                self._servers[name] = first
            if first is None or first is not self._executable:
                self._unsettled.add(name)

    def update(self) -> None:
        """Reads the slots that were still empty. A lazy one is filled in at the first call."""
        if self.image.end is not None or not self.image.name:
            return
        for name in sorted(self._unsettled):
            with contextlib.suppress(OSError):
                if server := self._bound(name):
                    self._servers[name] = server
                    self._unsettled.remove(name)

    def kind(self, beneath: Allocator | None) -> str | None:
        """The allocator's short name. `beneath` is the one that an unknown one was seen to call."""
        kinds = self._by_own_names
        if malloc := self._servers.get(MALLOC):
            own = self._allocator(malloc, MALLOC)
            if own is Allocator.CUSTOM and beneath is not None and malloc is not self._executable:
                own = beneath
            own = Allocator.CUSTOM if own is None else own
            # A program that brings a known allocator along is taken to prefer it.
            kinds.insert(len(kinds) if own.name in ("GLIBC", "MUSL", "CUSTOM") else 0, own)
        elif NEW in self._servers:
            kinds.append(Allocator.CUSTOM)
        return kinds[0].name.lower() if kinds else None

    def title(self, beneath: Allocator | None) -> str | None:
        parts, malloc, new = [], self._servers.get(MALLOC), self._servers.get(NEW)
        if malloc:
            parts.append(self._title_of(malloc, MALLOC))
            if beneath is not None and self._allocator(malloc, MALLOC) is Allocator.CUSTOM:
                parts[0] += f" over {beneath.name.lower()}"
        for_new = new and not self._forwards(new) and self._title_of(new, NEW)
        if for_new and for_new != (malloc and self._title_of(malloc, MALLOC)):
            parts.append(f"{for_new} for new")
        parts += [other.name.lower() for other in self._by_own_names if other is not beneath]
        return " + ".join(dict.fromkeys(parts)) or None

    def problems(self) -> list[str]:
        return [
            f"{_WORDS[name]} is served by {as_text(server.name)}, where it cannot be probed, so "
            "the heap profiles lack its blocks. The page_faults profile shows who grows the memory."
            for name, server in self._servers.items()
            if self._allocator(server, name) is None
            and not (name == NEW and self._forwards(server))
        ]

    @property
    def _by_own_names(self) -> list[Allocator]:
        return sorted({other for each in self._providers.values() for other in each.by_own_names})

    def _allocator(self, binary: Binary, name: str) -> Allocator | None:
        provider = self._providers.get(binary)
        return provider.allocator_of(name) if provider and name not in self._unprobed else None

    def _forwards(self, binary: Binary) -> bool:
        return binary in self._providers and self._providers[binary].forwards_new

    def _title_of(self, binary: Binary, name: str) -> str:
        allocator = self._allocator(binary, name)
        if allocator not in (None, Allocator.CUSTOM):
            return str(allocator.name.lower())
        title = as_text(binary.name) + ("'s own" if binary is self._executable else "")
        return title + (" (not probed)" if allocator is None else "")

    def _bound(self, name: str) -> Binary | None:
        space = self.image.space
        holders = [b for b, each in self._providers.items() if slot_of(name) in each.sites.symbols]
        if not (holders := [binary for binary in holders if binary.description][:_MOST_SLOTS]):
            return None
        biases = {m.binary: m.bias for m in space.mappings if m.binary in holders}
        symbols = {b: self._providers[b].sites.symbols for b in holders if b in biases}
        slots = [(biases[binary] + own[slot_of(name)]) % 2**64 for binary, own in symbols.items()]
        with resident_memory(self.image.any_thread) as memory:
            values = memory.read(np.array(slots, np.uint64)).values.tolist()
        for holder, value in zip(symbols, values, strict=True):
            if (mapping := space.find(value)) is None or (server := mapping.binary) is None:
                continue
            # An empty slot leads to its own PLT, and a function's address may be the executable's.
            stub = server in (holder, self._executable)
            sites = self._providers[server].sites if server in self._providers else Sites()
            probed = {f.address for f in sites.functions if name in f.names}
            address, symbol = value - mapping.bias, sites.symbols.get(name)
            if not stub or address == symbol or address in probed:
                if not probed & {address, symbol}:
                    self._unprobed.add(name)
                return server
        return None
