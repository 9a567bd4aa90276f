"""The HotSpot JVM, with any collector. A pause is a safepoint in which the collector works."""

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Location, Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import ABSENT, RESULT, Value, argument, constant, recall
from ebpfprof.runtimes.hotspot.names import class_name
from ebpfprof.worker.jobs.sites import FindSites, checked

_YOUNG, _CONCURRENT, _FULL = range(3)
# The names of the GarbageCollectorMXBeans, as far as they tell them apart.
_MANAGERS = {
    _YOUNG: (b"G1 Young", b"Copy", b"PS Scave"),
    _CONCURRENT: (b"ZGC Cycl", b"Shenandoah Cycle"),
    _FULL: (b"G1 Old", b"MarkSwee", b"PS MarkS"),
}

_STOP, _RESUME = "_ZN20SafepointSynchronize5beginEv", "_ZN20SafepointSynchronize3endEv"
_WORKS = "_ZN15VM_GC_Operation15notify_gc_beginEb"
_REQUEST = "_ZN15VM_GC_Operation13doit_prologueEv"
_COUNTS = tuple(f"_ZN15GCMemoryManager6gc_endEbbbbN7GCCause5CauseEb{more}" for more in ("PKc", ""))
_G1_CYCLE = "_ZN16G1ConcurrentMark20concurrent_cycle_endEv"
_SUMMARY = "_ZNK8GCTracer26send_gc_heap_summary_eventEN6GCWhen4TypeERK13GCHeapSummary"
_READS_SUMMARY = "_ZNK24GCHeapSummaryEventSender5visitEPK13GCHeapSummary"
_NEW_BUFFER = "_ZN11AllocTracer27send_allocation_in_new_tlabEP5KlassPP12HeapWordImplmmP10JavaThread"
_NO_BUFFER = "_ZN11AllocTracer28send_allocation_outside_tlabEP5KlassPP12HeapWordImplmP10JavaThread"
_READS_KLASS, _READS_SYMBOL = "_ZNK5Klass13external_nameEv", "_ZNK6Symbol11as_C_stringEv"

# From memoryManager.hpp, gcHeapSummary.hpp, klass.hpp and symbol.hpp in src/hotspot/share.
_MANAGER_NAME = 0x60
_HEAP_START, _HEAP_COMMITTED_END, _HEAP_USED = 0x8, 0x10, 0x20
_KLASS_NAME, _SYMBOL_LENGTH, _SYMBOL_BODY = 0x18, 4, 6


class HotSpotGc(Observer):
    remedy = "use Java 17 with its symbols (openjdk-17-dbg, if libjvm.so is stripped)"

    def search(self) -> FindSites:
        return FindSites(
            functions={
                **dict.fromkeys((_STOP, _RESUME, _WORKS, _REQUEST, _G1_CYCLE), 0),
                **dict.fromkeys(_COUNTS, 5),
                **dict.fromkeys((_SUMMARY, _NEW_BUFFER, _NO_BUFFER), 3),
            },
            exits=True,
            offsets={
                **{name: [_MANAGER_NAME] for name in _COUNTS},
                _READS_SUMMARY: [_HEAP_START, _HEAP_COMMITTED_END, _HEAP_USED],
                _READS_KLASS: [_KLASS_NAME],
                _READS_SYMBOL: [_SYMBOL_LENGTH, _SYMBOL_BODY],
            },
        )

    def plan(self, at: Locator) -> Plan:
        at.require(at.has(_STOP), "its safepoints were not found")
        # Later releases have further collectors, by other names.
        is_known = (self.build.version or "").split(".")[0] == "17"
        is_known &= any(at.has(checked(name)) for name in _COUNTS)
        at.require(is_known, "the layout of its collectors is unknown")
        pause, resume = recall("pause"), at.entry(_RESUME)
        is_other = (pause + 1).otherwise(0).equals(0)
        generation = _generation(argument(0).load(_MANAGER_NAME))
        counted = recall("counted")
        points = [
            # Of the threads that ask for the same collection, one is told to go on.
            at.exits(_REQUEST).emits(events.trigger(), when=RESULT & 0xFF),
            at.entry(_STOP).emits(
                events.stop(scope=events.SHARED),
                events.remember("pause", ABSENT),
                events.remember("used", ABSENT),
            ),
            at.entry(_WORKS).emits(events.remember("pause", pause.otherwise(_CONCURRENT))),
            at.entry(*_COUNTS).emits(
                events.remember("counted", generation),
                events.start(counted),
                events.remember("pause", counted.when(pause + 1).otherwise(pause)),
                when=argument(4) & 0xFF,
            ),
            resume.emits(events.resume(pause, scope=events.SHARED), when=pause + 1),
            resume.emits(events.heap(live=recall("used")), when=pause.equals(_FULL)),
            resume.emits(events.cancel(scope=events.SHARED), when=is_other),
        ]
        if at.has(_G1_CYCLE):
            points.append(at.entry(_G1_CYCLE).emits(events.start(_CONCURRENT)))
        if at.has(_SUMMARY, checked(_READS_SUMMARY)):
            summary = argument(2)
            size = summary.load(_HEAP_COMMITTED_END) - summary.load(_HEAP_START)
            used = events.remember("used", summary.load(_HEAP_USED))
            points.append(at.entry(_SUMMARY).emits(events.heap(size), used))
        if at.has(_NEW_BUFFER, _NO_BUFFER):
            named = at.has(checked(_READS_KLASS), checked(_READS_SYMBOL))
            points += [_allocation(at.entry(name), named) for name in (_NEW_BUFFER, _NO_BUFFER)]
        return Plan(("young", "concurrent", "full"), points)

    def class_name(self, raw: bytes) -> str:
        return class_name(raw.decode(errors="replace"))


def _generation(name: Value) -> Value:
    found = ABSENT
    for generation, prefixes in _MANAGERS.items():
        for prefix in prefixes:
            matches = constant(1)
            for start in range(0, len(prefix), 8):
                part = prefix[start : start + 8]
                matches &= name.load(start, len(part)).equals(int.from_bytes(part, "little"))
            found = found.otherwise(constant(generation).when(matches))
    return found


def _allocation(location: Location, named: bool) -> Point:
    """The third argument is the size of the new buffer, or of an object too large for one."""
    if not named:
        return location.emits(events.allocate(argument(2)), hot=True)
    symbol = argument(0).load(_KLASS_NAME)
    name, length = symbol + _SYMBOL_BODY, symbol.load(_SYMBOL_LENGTH, size=2)
    sample = events.allocate(argument(2), class_name=name, class_length=length)
    return location.emits(sample, hot=True)


OBSERVER = HotSpotGc
