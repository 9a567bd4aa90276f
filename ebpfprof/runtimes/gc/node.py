"""Node's V8. A scavenge is also a sample of allocation, if the young space was full."""

from ebpfprof.runtimes.gc.events import Allocate, Heap, Remember, Resume, Start, Stop
from ebpfprof.runtimes.gc.observer import NotObserved, Observer, Places, Plan, Point
from ebpfprof.runtimes.gc.values import THREAD_POINTER, argument, constant, recall, register
from ebpfprof.worker.jobs.layout import FindCheckedSites, checked
from ebpfprof.worker.jobs.sites import Sites

_STOP = "_ZN2v88internal8GCTracer20StartObservablePauseEv"
_RESUME = "_ZN2v88internal8GCTracer19StopObservablePauseEv"
_COLLECT = (
    "_ZN2v88internal4Heap24PerformGarbageCollection"
    "ENS0_16GarbageCollectorENS0_23GarbageCollectionReasonEPKc"
)
_BEFORE = "_ZN2v88internal8GCTracer16StartInSafepointEv"
_AFTER = "_ZN2v88internal8GCTracer15StopInSafepointEv"

# From src/common/globals.h and GCTracer in src/heap/gc-tracer.h, of V8 11.3.
_MARK_COMPACTOR = _ALLOCATION_FAILURE = 1
_OBJECTS_BEFORE, _OBJECTS_AFTER, _MEMORY_AFTER, _YOUNG_ALLOCATED = 0x38, 0x40, 0x50, 0xCA8


class V8Gc(Observer):
    remedy = "install Node 20 from nodejs.org, whose binary has its symbols"

    def search(self) -> FindCheckedSites:
        return FindCheckedSites(
            functions={_STOP: 0, _RESUME: 1, _COLLECT: 3},
            offsets={
                _BEFORE: [_OBJECTS_BEFORE, _YOUNG_ALLOCATED],
                _AFTER: [_OBJECTS_AFTER, _MEMORY_AFTER],
            },
        )

    def plan(self, found: Sites) -> Plan:
        at = Places(found)
        if not all(map(at.has, (_STOP, _RESUME, _COLLECT))):
            raise NotObserved("the entry points of its collector were not found")
        is_full = (argument(1) & 0xFF).equals(_MARK_COMPACTOR)
        filled = (argument(2) & 0xFF).equals(_ALLOCATION_FAILURE)
        points = [
            at.entry(_STOP).emits(Stop()),
            at.entry(_COLLECT).emits(
                Start(is_full),
                Remember("full", is_full, THREAD_POINTER),
                Remember("filled", filled, THREAD_POINTER),
            ),
            at.entry(_RESUME).emits(Resume()),
        ]
        if at.has(checked(_BEFORE)) and at.has(checked(_AFTER)):
            points += _sizes(at)
        return Plan(("scavenge", "mark-compact"), points)


def _sizes(at: Places) -> list[Point]:
    tracer, resume = argument(0), at.entry(_RESUME)
    after = tracer.load(_OBJECTS_AFTER)
    grown = tracer.load(_OBJECTS_BEFORE) - recall("objects", tracer)
    limit = constant(0).when(recall("filled", THREAD_POINTER).equals(0))
    # Each worker has a heap of its own. Only the main thread's stack lies above its thread pointer.
    on_main_thread = register("rsp") > THREAD_POINTER
    return [
        resume.emits(
            Allocate(grown.otherwise(tracer.load(_YOUNG_ALLOCATED)), limit=limit),
            Remember("objects", after, tracer),
        ),
        resume.emits(
            Heap(tracer.load(_MEMORY_AFTER), live=after.when(recall("full", THREAD_POINTER))),
            when=on_main_thread,
        ),
    ]


OBSERVER = V8Gc
