"""Follows allocator functions that jump into another library, as a proxy's do.

The block's address is then known only at the exits of a function of whatever name.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from ebpfprof.capture.collectors.heap.allocators import Prototype, providers_of
from ebpfprof.capture.probes.search import SiteSearch
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.sites import FindSites, Function, Sites

_MOST_HOPS = 3
_MOST_NAMES = 64
_MOST_SEARCHES = 64

_Callee = tuple[str, bool]
"""Its name, and whether it stores its result, as posix_memalign does."""


class TailCalls:
    def __init__(self, new_search: Callable[[FindSites], SiteSearch]) -> None:
        self._search = lru_cache(_MOST_SEARCHES)(lambda wanted: new_search(_job(wanted)))

    def followed(self, found: Mapping[Binary, Sites]) -> dict[Binary, Sites] | None:
        """With the functions that are jumped to. None while the worker is at it."""
        whole, searched = dict(found), set[_Callee]()
        callees = {
            callee
            for provider in providers_of(found).values()
            for function, signature, _ in provider.entries
            for callee in _callees(function, signature is Prototype.POSIX_MEMALIGN)
        }
        for _ in range(_MOST_HOPS):
            if not (wanted := tuple(sorted(callees - searched)[:_MOST_NAMES])):
                break
            if (results := self._search(wanted).results(found)) is None:
                return None
            searched.update(wanted)
            for binary, sites in results.items():
                if more := [function for function in sites.functions if function.exported]:
                    whole[binary] = replace(whole[binary], callees=whole[binary].callees + more)
                for function in more:
                    callees.update(_callees(function, (function.names[0], True) in wanted))
        return whole


def _job(wanted: tuple[_Callee, ...]) -> FindSites:
    names = [name for name, _ in wanted]
    stored = [name for name, stores in wanted if stores]
    return FindSites(functions=dict.fromkeys(names, 0), results=names, stored_results=stored)


def _callees(function: Function, stores: bool) -> Iterator[_Callee]:
    return ((way_out.symbol, stores) for way_out in function.exits or () if way_out.symbol)
