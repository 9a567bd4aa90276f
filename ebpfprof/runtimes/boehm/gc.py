"""The Boehm collector. bpf/runtimes/boehm.h reads the mark bits of sampled objects."""

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Location, Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import ABSENT, Value, argument, constant, recall, symbol
from ebpfprof.worker.jobs.sites import FindSites

_GRANULE = 16
# Incremental collections call the last two on their own.
_PAUSES = ("GC_try_to_collect_inner", "GC_stopped_mark", "GC_finish_collection")
_ALLOCATORS = ("GC_malloc_kind", "GC_malloc_kind_global", "GC_generic_malloc")


class BoehmGc(Observer):
    remedy = "install the debug symbols of libgc (libgc1-dbgsym on Debian), or do not strip it"

    def search(self) -> FindSites:
        functions = dict.fromkeys(_ALLOCATORS, 1)
        return FindSites(runtime="boehm", functions=functions, exits=True, early_exits=True)

    def plan(self, at: Locator) -> Plan:
        at.require(at.has("GC_get_gc_no.0.base"), "its counter of collections was not found")
        number, total = _getter(at, "GC_get_gc_no"), events.total(_getter(at, "GC_get_total_bytes"))
        heap = events.heap(_getter(at, "GC_get_heap_size"))
        points = [
            at.entry("GC_stopped_mark").emits(events.remember("number", number)),
            at.exits("GC_stopped_mark").emits(events.start(0, number - recall("number"))),
            at.exits("GC_finish_collection").emits(heap, total),
        ]
        for scope, function in enumerate(_PAUSES):
            points.append(at.entry(function).emits(events.stop(0, scope)))
            points.append(at.exits(function).emits(events.resume(scope=scope)))
        if at.has("GC_malloc_kind"):
            points += _allocation(at)
        return Plan(("full",), points)

    def forget(self, bpf: BpfObject, pid: int) -> None:
        bpf.maps["nurseries"].delete(pid)


def _allocation(at: Locator) -> list[Point]:
    # A request gets one byte more, so that a pointer just past it keeps it alive.
    size = (argument(0) + _GRANULE & -_GRANULE).when((argument(0) >> 40).equals(0))
    entry = at.entry("GC_malloc_kind")
    if not at.has("marks"):
        return [entry.emits(events.allocate(size, 1), hot=True)]
    returns = tuple(
        way_out.site
        for function in filter(None, map(at.found.function, _ALLOCATORS))
        for way_out in function.exits or ()
        if not way_out.tail_call
    )
    arrays = at.symbol("GC_get_heap_size.0.base").load()
    marks = events.note(owner=arrays + at.number("top_index"), extra=at.number("marks"))
    return [
        entry.emits(events.allocate(size, 1), hot=True, program="on_boehm_request"),
        Location(returns).emits(hot=True, program="on_boehm_object"),
        at.entry("GC_finish_collection").emits(
            marks, hot=True, always=True, program="on_boehm_marked"
        ),
    ]


def _getter(at: Locator, name: str) -> Value:
    """The value that this getter of the library would return."""
    numbers, result, index = at.found.symbols, constant(0), 0
    while (base := numbers.get(f"{name}.{index}.base")) is not None:
        term = symbol(base).load()
        if (offset := numbers.get(f"{name}.{index}.offset")) is not None:
            term = term.load(offset)
        result = result + term if numbers[f"{name}.{index}.sign"] > 0 else result - term
        index += 1
    return result if index else ABSENT


OBSERVER = BoehmGc
