"""Finds the holders that grow, each at the deepest path that accounts for the growth."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from ebpfprof.analysis.memory.trend import Shape, Trend, trend
from ebpfprof.common.snapshots import Fate, TypeTotal, main_type
from ebpfprof.common.units import SECOND
from ebpfprof.recording.memory_facts import HolderHistory, MemoryHistory

_LEAST_LOST = 12 << 10
_LEAST_HELD = 48 << 10
_LEAST_OF_RSS = 0.0005
_LEAST_OF_RSS_IN_RUNTIME = 0.02
"""A runtime's own tables grow for minutes, as its compiler warms up."""
_NEARLY_ALL = 0.85

Sizes = Sequence[int | None]


class Growth(NamedTuple):
    holder: HolderHistory
    trend: Trend
    """Without what grows below it and is listed apart."""
    types: list[TypeTotal]
    """Those that grow. Their figures are gains in the judged time."""
    apart: list[str]
    """The paths of the holders below it that are listed apart."""
    taken_from: str | None = None
    """A holder whose objects may only be passing to this one."""

    @property
    def type(self) -> TypeTotal | None:
        return main_type(self.types)


class GrowthFinder:
    def __init__(self, history: MemoryHistory, has_runtime: bool = False) -> None:
        self._times, last = history.times_ns, history.parts[-1]
        self._rss = last.other + last.native_live + last.native_free + last.managed_live
        self._rss += last.managed_free
        self._holders = history.holders
        self._has_runtime = has_runtime
        paths = {holder.path for holder in history.holders}
        self._below: defaultdict[str | None, list[HolderHistory]] = defaultdict(list)
        for holder in history.holders:
            self._below[holder.parent if holder.parent in paths else None].append(holder)

    def find(self) -> list[Growth]:
        found = [each for holder in self._below.pop(None, []) for each in self._within(holder)]
        return [each._replace(taken_from=self._source(each)) for each in found]

    def _source(self, growth: Growth) -> str | None:
        """A holder that shrinks as fast as this one grows."""
        rate = growth.trend.rate
        alike = (path for path, loss in self._losses.items() if rate / 1.5 < loss < rate * 1.5)
        return next(alike, None) if growth.trend.shape == Shape.GROWING else None

    @cached_property
    def _losses(self) -> dict[str, float]:
        found = {}
        for holder in self._holders:
            top = max(filter(None, holder.bytes), default=0) + 1
            fall = trend(self._times, [size and top - size for size in holder.bytes], _LEAST_LOST)
            if fall.shape == Shape.GROWING:
                found[holder.path] = fall.rate
        return found

    def _within(self, holder: HolderHistory) -> list[Growth]:
        below = [found for own in self._below.pop(holder.path, []) for found in self._within(own)]
        whole = self._judge(holder, [])
        growing = [found for found in below if found.trend.shape == Shape.GROWING]
        if whole.trend.shape == Shape.GROWING:
            # Which elements are followed changes from one snapshot to the next.
            growing = [found for found in growing if not found.holder.path.endswith("[]")]
            if sum(found.trend.rate for found in growing) >= _NEARLY_ALL * whole.trend.rate:
                return growing
        if not growing:
            return [whole] if whole.trend.shape != Shape.FLAT else below
        rest = self._judge(holder, [found.holder for found in _topmost(growing)])
        return growing + ([rest] if rest.trend.shape == Shape.GROWING else [])

    def _judge(self, holder: HolderHistory, apart: list[HolderHistory]) -> Growth:
        lost = holder.fate == Fate.LOST
        least = _LEAST_LOST if lost else _LEAST_HELD
        allocated = trend(self._times, _less(holder.bytes, [h.bytes for h in apart]), least, lost)
        # A block that doubles now and then is filled steadily.
        resident = _less(holder.resident_bytes, [h.resident_bytes for h in apart])
        whole = min(allocated, trend(self._times, resident, least), key=lambda t: t.shape.value)
        trends = list(self._types(holder, apart))
        if whole.shape == Shape.FLAT:
            # Objects that come and go may hide the growth of one type.
            steady = (t for _, t in trends if t.shape == Shape.GROWING)
            best = max(steady, key=lambda t: t.rate, default=whole)
            gained = best.last - best.first >= least
            whole = best if gained and whole.rate > best.rate / 2 else whole
        if whole.shape == Shape.GROWING and whole.last - whole.first < self._least_gain(holder):
            whole = whole._replace(shape=Shape.SLIGHT)
        types = [total for total, t in trends if t.shape != Shape.FLAT]
        largest = [TypeTotal(t.name, t.role, t.managed, 0, t.bytes[-1] or 0) for t in holder.types]
        return Growth(holder, whole, types or largest[:1], [each.path for each in apart])

    def _types(
        self, holder: HolderHistory, apart: list[HolderHistory]
    ) -> Iterator[tuple[TypeTotal, Trend]]:
        for own in holder.types:
            others = [t for each in apart for t in each.types if t.name == own.name]
            sizes = trend(
                self._times,
                _less(own.bytes, [t.bytes for t in others]),
                1,
                holder.fate == Fate.LOST,
            )
            counts = trend(self._times, _less(own.objects, [t.objects for t in others]))
            gains = (round(t.rate * t.span_ns / SECOND) for t in (counts, sizes))
            yield TypeTotal(own.name, own.role, own.managed, *gains), sizes

    def _least_gain(self, holder: HolderHistory) -> float:
        if holder.fate == Fate.LOST:
            return _LEAST_LOST
        native = not any(each.managed for each in holder.types)
        unnamed = " " in holder.path  # As in "anonymous mappings".
        internal = holder.internal or (self._has_runtime and native and unnamed)
        return max(
            _LEAST_HELD, self._rss * (_LEAST_OF_RSS_IN_RUNTIME if internal else _LEAST_OF_RSS)
        )


def _topmost(found: list[Growth]) -> list[Growth]:
    inner = {path for each in found for path in each.apart}
    return [each for each in found if each.holder.path not in inner]


def _less(sizes: Sizes, others: Sequence[Sizes]) -> Sizes:
    """Where one of the others is unknown, so is the rest."""
    return [
        None if size is None or None in parts else max(size - sum(filter(None, parts)), 1)
        for size, *parts in zip(sizes, *others, strict=True)
    ]
