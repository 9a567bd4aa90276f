"""`--pools FILE`: counts the objects of each pool of a declared allocator."""

from collections import defaultdict

import numpy as np

from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.collectors.records import pack_tag
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Probe, Window
from ebpfprof.capture.probes.programs import LoadOptions
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.allocators.declaration import DeclaredFunction, Expression, shipped
from ebpfprof.common.collectors import HEAP, POOLS
from ebpfprof.common.text import c_string
from ebpfprof.recording.facts import OtherPoolAllocs, PoolCounts, ProcessPools
from ebpfprof.worker.jobs.sites import FindSites, Function, Site, Sites

_RETURNS: dict[str, int] = {"returns": True}
_RETURNS_UNSEEN = _RETURNS | {"loses_result": True}
_OBJECTS_WITHOUT_BUDGET = 1 << 20


class PoolCollector(ProbeCollector):
    name = "pools"
    niche = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        own = context.settings[POOLS]
        taken = {function.function for each in own for function in each.functions}
        others = [d for d in shipped() if taken.isdisjoint(f.function for f in d.functions)]
        self._allocators = [*own, *(others if context.settings[HEAP] != "off" else ())]
        self._declared = [(n, f) for n, d in enumerate(self._allocators) for f in d.functions]
        self._unfound = taken
        self._first_windows: dict[Image, int | None] = {}
        """The number of each process's first window, or None once calls may have been missed."""
        self._facts: dict[Image, ProcessPools] = {}
        self._others = 0

    def wanted(self) -> FindSites:
        functions = {declared.function: declared.arguments for _, declared in self._declared}
        allocating = [each.function for _, each in self._declared if each.kind == "alloc"]
        return FindSites(functions=functions, results=allocating)

    def load_options(self) -> LoadOptions:
        unlimited = self.context.settings.max_overhead is None
        entries = {"pool_objects": _OBJECTS_WITHOUT_BUDGET} if unlimited else {}
        return LoadOptions(entries={"declared": len(self._declared), **entries})

    def loaded(self, bpf: BpfObject) -> None:
        table = bpf.maps["declared"].view()
        for number, (allocator, declared) in enumerate(self._declared):
            row, functions = table[number], self._allocators[allocator].functions
            row["allocator"], row["has_free"] = allocator, any(f.kind == "free" for f in functions)
            for name in ("pool", "size", "name", "object"):
                _encode(getattr(declared, name), row[name])

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        probes = []
        for binary, sites in found.items():
            tags: defaultdict[tuple[int, bool], dict[str, int]] = defaultdict(dict)
            by_key: dict[tuple[int, bool], Site] = {}
            probed = set()
            for number, (_, declared) in enumerate(self._declared):
                if not (function := sites.function(declared.function)) or function.clone:
                    continue
                self._unfound.discard(declared.function)
                if function.address in probed:  # Of two names for one function, the first counts.
                    continue
                probed.add(function.address)
                for site, returning, tag in self._sites(number, declared, function):
                    tags[key := (site.offset, returning)] |= tag
                    if key not in by_key or site.arguments:
                        by_key[key] = site
            for key, site in by_key.items():
                packed = pack_tag(types_of("pools").struct("pool_tag"), tags[key])
                probes.append(Probe("count_pool_call", binary, site, packed, returning=key[1]))
        return probes

    def _sites(
        self, number: int, declared: DeclaredFunction, function: Function
    ) -> list[tuple[Site, bool, dict[str, int]]]:
        """Each site, whether it takes a return probe, and its members of `struct pool_tag`."""
        tag = {"function": number, declared.kind: True}
        if declared.kind != "alloc":
            return [(function.entry, False, tag)]
        entry, exits = function.entry_apart, function.exits or []
        # One probe has one set of arguments, and the entry needs them all.
        if any(e.site.offset == entry.offset and not e.tail_call for e in exits):
            exits = []
        blind = not exits or any(e.tail_call for e in exits)
        allowed = declared.return_probe and not self.context.arming.calibrated.return_hazard
        if blind and allowed and function.paired:
            return [(function.paired, False, tag), (function.paired, True, _RETURNS)]
        if not exits:
            return [(function.entry, False, tag | _RETURNS_UNSEEN)]
        ends = [(e.site, False, _RETURNS_UNSEEN if e.tail_call else _RETURNS) for e in exits]
        return [(entry, False, tag), *ends]

    def window_closed(self, window: Window) -> None:
        if self._first_windows.setdefault(window.image, window.number) != window.number:
            self._first_windows[window.image] = None

    def gave_up(self, image: Image, reason: str) -> None:
        super().gave_up(image, reason)
        self._first_windows[image] = None

    def stop(self) -> None:
        super().stop()
        if self._unfound:
            self.context.sink.notice(
                "pools.missing",
                f"--pools declares {', '.join(sorted(self._unfound))}, which no target has. Check "
                "the spelling with `nm`; a function that is inlined or stripped cannot be probed.",
            )
            self._unfound = set()

    def collect(self, now: int) -> None:
        sink, pools = self.context.sink, self.bpf.maps["pools"]
        rows: defaultdict[Image, list[PoolCounts]] = defaultdict(list)
        for key in pools:
            born, address, pid, allocator = key[["born", "address", "pid", "allocator"]].item()
            image = self.context.images.at(pid, born, now)
            rows[image].append(self._row(allocator, address, pools.get(key)))
            if image.end is not None:
                pools.delete(key)
        for image, own in rows.items():
            whole = self._first_windows.get(image, 0) is not None and not self.windowed(image)
            fact = ProcessPools(sink.process_id(image), whole, own)
            if self._facts.get(image) != fact:
                self._facts[image] = fact
                sink.emit(fact.record(image.id))
        for image in [i for i in {*self._facts, *self._first_windows} if i.end is not None]:
            self._first_windows.pop(image, None)
            if self._facts.pop(image, None) and not self.stopped:
                self.bpf.programs["sweep_objects"].run()
        if (others := int(self.bpf.maps["other_allocs"].view()[0])) != self._others:
            self._others = others
            sink.emit(OtherPoolAllocs(others).record())

    def _row(self, allocator: int, address: int, pool: np.void) -> PoolCounts:
        declaration = self._allocators[allocator]
        name = c_string(pool["name"].tobytes())
        named = bool(name) and name.isprintable() and "\ufffd" not in name
        # Without its name, a shipped declaration does not fit this version of the program.
        sized = pool["unsized"] < pool["allocs"] and (
            named or declaration in self.context.settings[POOLS]
        )
        counts = {key: max(0, int(pool[key])) for key in pool.dtype.names or () if key != "name"}
        shown = name if named else None
        return PoolCounts(declaration.allocator, shown, address, bool(sized), **counts)


def _encode(expression: Expression, struct: np.void) -> None:
    struct["has_argument"] = expression.argument is not None
    struct["argument"] = expression.argument or 0
    for step, (offset, size) in enumerate([*expression.loads, (expression.offset, 0)]):
        struct["offsets"][step], struct["sizes"][step] = offset, size
