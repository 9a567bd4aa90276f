"""Node's V8. Compiled code allocates inline, and calls the runtime only when its area is full.

Those calls are the allocation samples. Collections would be poor samples: in a server V8 runs most
of them from the event loop, between requests.
"""

from ebpfprof.arch import ABI
from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import THREAD_POINTER, Value, argument, recall, register
from ebpfprof.common.units import MILLISECOND
from ebpfprof.worker.jobs.sites import FindSites, checked

_STOP = "_ZN2v88internal8GCTracer20StartObservablePauseEv"
_RESUME = "_ZN2v88internal8GCTracer19StopObservablePauseEv"
_COLLECT = (
    "_ZN2v88internal4Heap24PerformGarbageCollection"
    "ENS0_16GarbageCollectorENS0_23GarbageCollectionReasonEPKc"
)
_BEFORE = "_ZN2v88internal8GCTracer16StartInSafepointEv"
_AFTER = "_ZN2v88internal8GCTracer15StopInSafepointEv"
_MARK = (
    "_ZN2v88internal4Heap23StartIncrementalMarking"
    "EiNS0_23GarbageCollectionReasonENS_15GCCallbackFlagsENS0_16GarbageCollectorE"
)
_YOUNG_PAGE = "_ZN2v88internal17SemiSpaceNewSpace12AddFreshPageEv"
_OLD_AREA = "_ZN2v88internal14PagedSpaceBase13RefillLabMainEiNS0_16AllocationOriginE"
_LARGE_PAGE = (
    "_ZN2v88internal15MemoryAllocator17AllocateLargePage"
    "EPNS0_16LargeObjectSpaceEmNS0_13ExecutabilityE"
)

# From src/common/globals.h and GCTracer in src/heap/gc-tracer.h, of V8 11.3.
_MARK_COMPACTOR = _ALLOCATION_FAILURE = 1
_EXTERNAL_MEMORY = 7
_MARKED_AT_INTERRUPT, _MARKED_IN_TASK, _TASK = 8, 9, 12
_OBJECTS_BEFORE, _OBJECTS_AFTER, _MEMORY_AFTER, _YOUNG_ALLOCATED = 0x38, 0x40, 0x50, 0xCA8
# From spaces.h, new-spaces.h and heap.h in src/heap.
_PAGE_BYTES = 1 << 18
_HEAP, _AREA, _WHOLE_AREA = 0x8, 0x50, 0x58  # of a space
_TOP, _WHOLE_START, _WHOLE_END = 0x8, 0x0, 0x8  # of those areas
_GC_STATE = 0x228

_TOKEN_BYTES = 64
_WALK_GAP_NS = 5 * MILLISECOND
"""A stack for every page would leave nothing of the budget to the native heap."""


class V8Gc(Observer):
    remedy = "install Node 20 from nodejs.org, whose binary has its symbols"

    def search(self) -> FindSites:
        return FindSites(
            functions={_STOP: 0, _RESUME: 1, _COLLECT: 3, _MARK: 3}
            | {_YOUNG_PAGE: 1, _OLD_AREA: 2, _LARGE_PAGE: 3},
            offsets={
                _BEFORE: [_OBJECTS_BEFORE, _YOUNG_ALLOCATED],
                _AFTER: [_OBJECTS_AFTER, _MEMORY_AFTER],
                _YOUNG_PAGE: [_HEAP, _AREA, _GC_STATE],
                _OLD_AREA: [_HEAP, _AREA, _WHOLE_AREA],
            },
        )

    def plan(self, at: Locator) -> Plan:
        at.require(at.has(_STOP, _RESUME, _COLLECT), "its collector's entry points were not found")
        is_full = (argument(1) & 0xFF).equals(_MARK_COMPACTOR)
        reason = recall("reason", THREAD_POINTER)
        marked = reason.equals(_MARKED_IN_TASK) | reason.equals(_MARKED_AT_INTERRUPT)
        resume = at.entry(_RESUME)
        points = [
            at.entry(_STOP).emits(events.stop()),
            at.entry(_COLLECT).emits(
                events.start(is_full),
                events.remember("full", is_full, THREAD_POINTER),
                events.remember("reason", argument(2) & 0xFF, THREAD_POINTER),
            ),
            resume.emits(events.resume(deferred=reason.equals(_TASK) | marked)),
        ]
        if at.has(_MARK):
            # ArrayBuffers lie outside the heap, so no sample would explain this collection.
            for_buffers = (argument(2) & 0xFF).equals(_EXTERNAL_MEMORY)
            trigger = events.thread_trigger(_MARK_COMPACTOR)
            points.append(at.entry(_MARK).emits(trigger, when=for_buffers))
        if at.has(checked(_BEFORE), checked(_AFTER)):
            points += _sizes(at)
        if at.has(checked(_YOUNG_PAGE), checked(_OLD_AREA), _LARGE_PAGE):
            points += _allocations(at)
        return Plan(("scavenge", "mark-compact"), points)


def _sizes(at: Locator) -> list[Point]:
    tracer, resume = argument(0), at.entry(_RESUME)
    after = tracer.load(_OBJECTS_AFTER)
    live = after.when(recall("full", THREAD_POINTER))
    grown = tracer.load(_OBJECTS_BEFORE) - recall("objects", tracer)
    # Each worker has a heap of its own. Only the main thread's stack lies above its thread pointer.
    on_main_thread = register(ABI.stack_pointer) > THREAD_POINTER
    filled = recall("reason", THREAD_POINTER).equals(_ALLOCATION_FAILURE)
    return [
        # This sample is so light that it matters only while the budget allows no real ones.
        resume.emits(events.allocate(_TOKEN_BYTES), when=filled),
        resume.emits(
            events.counted(grown.otherwise(tracer.load(_YOUNG_ALLOCATED))),
            events.remember("objects", after, tracer),
        ),
        resume.emits(events.heap(tracer.load(_MEMORY_AFTER), live=live), when=on_main_thread),
    ]


def _allocations(at: Locator) -> list[Point]:
    """A full allocation area is charged to the stack whose object did not fit in it."""
    space = argument(0)
    top, whole = space.load(_AREA).load(_TOP), space.load(_WHOLE_AREA)
    # When there is no fresh page, V8 asks twice before it collects.
    is_new = top.differs(recall("top", space).otherwise(0))
    # V8 may hand an area out in pieces.
    overflows = top.differs(0) & (top + (argument(1) & 0xFFFFFFFF) > whole.load(_WHOLE_END))
    return [
        at.entry(_YOUNG_PAGE).emits(
            _sample((top - 1 & _PAGE_BYTES - 1) + 1),
            events.remember("top", top, space),
            when=_is_mutating(space) & is_new,
            hot=True,
        ),
        at.entry(_OLD_AREA).emits(
            _sample(top - whole.load(_WHOLE_START)), when=_is_mutating(space) & overflows, hot=True
        ),
        at.entry(_LARGE_PAGE).emits(_sample(argument(2)), hot=True),
    ]


def _sample(size: Value) -> events.Event:
    return events.allocate(size, walk_gap_ns=_WALK_GAP_NS)


def _is_mutating(space: Value) -> Value:
    """The collector allocates too, for the survivors that it copies."""
    return space.load(_HEAP).load(_GC_STATE, size=4).equals(0)


OBSERVER = V8Gc
