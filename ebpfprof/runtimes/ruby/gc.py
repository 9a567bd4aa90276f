"""CRuby 3.1 and 3.4. A collection is many pauses, since it marks and sweeps in steps.

Allocation is sampled where a page of free slots is used up. The offsets are those of
rb_objspace_t in gc.c; the binary's own getters must agree with them.
"""

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import ABSENT, Value, argument, constant, recall, symbol
from ebpfprof.worker.jobs.sites import FindSites

_COUNT = {"3.1": 0x1B8, "3.4": 0x3F0}
# Before profile.count, in both.
_LATEST_REASON = -0x64
_MAJOR_REASONS = 0xFF
_SLOT = 40
_MOST_BYTES = 4 << 14
_TYPE_MASK, _T_CLASS, _T_IMEMO = 0x1F, 2, 0x1A
_NOT_EMBEDDED = 1 << 13


class RubyGc(Observer):
    remedy = "use Ruby 3.1, or Ruby 3.4 with its symbols (from a -dbgsym package, or not stripped)"

    def search(self) -> FindSites:
        return FindSites(
            runtime="ruby", functions={"newobj_of": 0}, symbols=["ruby_current_vm_ptr"]
        )

    def plan(self, at: Locator) -> Plan:
        series = self.build.series
        is_known = series in _COUNT and at.found.symbols.get("count") == _COUNT[series]
        at.require(is_known, "the layout of its heap is unknown")
        space = at.symbol("ruby_current_vm_ptr").load().load(at.number("objspace"))
        return Plan(("minor", "major"), (_points_31 if series == "3.1" else _points_34)(at, space))


def _pauses(at: Locator, space: Value, when: Value | None, *levels: events.Event) -> list[Point]:
    profile = space + at.number("count")
    count = profile.load()
    generation = (profile.load(_LATEST_REASON, 4) & _MAJOR_REASONS) > 0
    return [
        at.marker("enter").emits(events.stop(), events.remember("count", count), when=when),
        at.marker("exit").emits(
            events.start(generation, count - recall("count")),
            events.remember("count", ABSENT),
            events.resume(generation),
            *levels,
            when=when,
        ),
    ]


def _points_31(at: Locator, space: Value) -> list[Point]:
    # Finalizers at exit run under the same flag, with dont_gc and dont_incremental set.
    running = (space.load(0x10, 1) & 0x18).differs(0x18)
    objects = space.load(0x18)
    total, heap = events.total(objects * _SLOT, objects), events.heap(space.load(0x108) << 14)
    points = _pauses(at, space, running, total, heap)

    kind = argument(0).when((argument(1) & _TYPE_MASK).differs(_T_IMEMO))
    name = ABSENT
    if at.has("classpath_id"):
        # A class's name is among the first of its instance variables, which are in a st_table.
        entries = recall("entries")
        for entry in range(0, 4 * 24, 24):
            is_name = entries.load(entry + 8).equals(at.symbol("classpath_id").load())
            name = name.otherwise(entries.load(entry + 16).when(is_name))
    new = objects - recall("objects")
    table = events.remember("entries", _class(kind).load(0x18).load(8).load(48))
    naming = table, events.remember("name", name)
    # An object without write barriers always takes its slow path, and so stands for itself. If
    # it is the one that takes a new page, the next sample stands for that page too.
    for path, count, counted in (
        ("slow_protected", new, objects),
        ("slow_unprotected", constant(1), recall("objects") + 1),
    ):
        sample = events.allocate(count * _SLOT, count, _text(recall("name"), 16), limit=_MOST_BYTES)
        steps = (*naming, sample, events.remember("objects", counted), total)
        points += [at.entry(path).emits(*steps, hot=True)] if at.has(path) else []
    return points


def _points_34(at: Locator, space: Value) -> list[Point]:
    objects, size = constant(0), constant(0)
    for number in range(5):
        objects += (count := space.load(0x48 + 0x90 * number))
        size += count * (_SLOT << number)
    levels = events.total(size, objects), events.heap(space.load(0x340).load() << 16)
    points = _pauses(at, space, None, *levels)
    if at.has("miss") and (caller := at.found.function("newobj_of")):
        heap = argument(0)
        count = (space + heap * 0x90).load(0x48)
        offset = argument(2) - symbol(caller.address)
        kind = argument(1).when((offset > 0) & (offset < caller.size))
        new = count - recall("objects", heap)
        name = _text(_class(kind).load(at.number("classpath")), 24)
        sample = events.allocate(new * (constant(_SLOT) << heap), new, name, limit=1 << 16)
        points.append(
            at.marker("miss").emits(sample, events.remember("objects", count, heap), hot=True)
        )
    return points


def _class(value: Value) -> Value:
    return value.when((value.load() & _TYPE_MASK).equals(_T_CLASS))


def _text(string: Value, embedded_at: int) -> Value:
    """The bytes of a String, which in both versions is either embedded or pointed to at 24."""
    return string.load(24).when(string.load() & _NOT_EMBEDDED).otherwise(string + embedded_at)


OBSERVER = RubyGc
