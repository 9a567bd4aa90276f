"""Mono's SGen. An allocation buffer is charged to the object that did not fit the last one."""

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import THREAD_POINTER, Value, argument, recall
from ebpfprof.worker.jobs.sites import FindSites, checked

_NURSERY, _MAJOR = range(2)
_CLASS_NAME = 0x40  # in MonoClass, from mono/metadata/class-private-definition.h
_PHASES = (
    "sgen_stop_world",
    "collect_nursery",
    "major_start_collection",
    "major_finish_collection",
)
_ALLOCATORS = (
    *("sgen_try_alloc_obj_nolock", "sgen_los_alloc_large_inner"),
    *("sgen_nursery_alloc_range", "sgen_nursery_alloc"),
)
_COUNTERS = ("bytes_allocated_attached", "bytes_allocated_detached")


class SgenGc(Observer):
    remedy = "run mono-sgen, and install its debug symbols (mono-runtime-dbg)"

    def search(self) -> FindSites:
        return FindSites(
            functions={
                **dict.fromkeys((*_PHASES, "sgen_memgov_collection_end"), 0),
                **dict(zip(_ALLOCATORS, (1, 2, 1, 1), strict=True)),
            },
            symbols=["total_alloc", *_COUNTERS],
            offsets={"mono_class_get_name": [_CLASS_NAME]},
        )

    def plan(self, at: Locator) -> Plan:
        collected, collects = recall("collected"), events.remember("collected", 1)
        # sgen_restart_world calls this last. The world is also stopped for other purposes.
        restarted = at.entry("sgen_memgov_collection_end")
        heap = events.heap(at.symbol("total_alloc").load())
        points = [
            at.entry("sgen_stop_world").emits(events.stop(), events.remember("collected", 0)),
            at.entry("collect_nursery").emits(events.start(_NURSERY), collects),
            at.entry("major_start_collection").emits(events.start(_MAJOR), collects),
            at.entry("major_finish_collection").emits(events.during(_MAJOR), collects),
            restarted.emits(events.resume(), heap, when=collected),
            restarted.emits(events.cancel(), when=collected.equals(0)),
        ]
        if at.has(*_COUNTERS):
            attached, detached = (at.symbol(name).load() for name in _COUNTERS)
            points.append(restarted.emits(events.total(attached + detached), when=collected))
        if at.has(*_ALLOCATORS):
            points += _allocations(at)
        return Plan(("nursery", "major"), points)


def _allocations(at: Locator) -> list[Point]:
    def name(vtable: Value) -> Value | None:
        return vtable.load().load(_CLASS_NAME) if at.has(checked("mono_class_get_name")) else None

    slow_path, large, buffer, beside_buffer = map(at.entry, _ALLOCATORS)
    in_nursery = events.allocate(argument(0), class_name=name(recall("vtable", THREAD_POINTER)))
    return [
        slow_path.emits(events.remember("vtable", argument(0), THREAD_POINTER), hot=True),
        buffer.emits(in_nursery, hot=True),
        beside_buffer.emits(in_nursery, hot=True),
        large.emits(events.allocate(argument(1), class_name=name(argument(0))), hot=True),
    ]


OBSERVER = SgenGc
