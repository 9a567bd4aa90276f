"""Tells steady growth from noise, from a step, and from growth that is ending."""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

import numpy as np

from ebpfprof.common.arrays import F64
from ebpfprof.common.units import SECOND

FEWEST_POINTS = 4
SHORTEST_NS = 5 * SECOND
"""Of the time that is judged."""
_ENOUGH_POINTS, _ENOUGH_RISING = 8, 6
"""Fewer may rise by chance, so they must lie close to a line."""
_WARM_UP = 1 / 3
_RISING_PAIRS, _RISING_PAIRS_IF_LOST = 0.9, 0.85
_LARGEST_SCATTER = 0.12
"""Of the gain."""
_LEAST_NOISY_GAIN = 0.02
"""Of the size. A size that also falls may drift by less."""


class Shape(Enum):
    GROWING = auto()
    UNEVEN = auto()
    """It rises, but so few sizes could do that by chance."""
    SLOWING = auto()
    SLIGHT = auto()
    """It grows steadily, but by too little to be sure of."""
    STOPPED = auto()
    """It grew, and no longer does."""
    FLAT = auto()
    """It has not grown, or not steadily."""


class Trend(NamedTuple):
    shape: Shape
    rate: float = 0
    """A second."""
    first: int = 0
    last: int = 0
    span_ns: int = 0
    points: int = 0


def judged_from(times_ns: Sequence[int]) -> int:
    """The index of the first snapshot to judge. The time before is left for caches to fill."""
    if not times_ns:
        return 0
    warm = times_ns[0] + _WARM_UP * (times_ns[-1] - times_ns[0])
    return max(min(int(np.searchsorted(times_ns, warm)), len(times_ns) - FEWEST_POINTS), 0)


def can_judge(times_ns: Sequence[int]) -> bool:
    judged = times_ns[judged_from(times_ns) :]
    return len(judged) >= FEWEST_POINTS and judged[-1] - judged[0] >= SHORTEST_NS


def trend(
    times_ns: Sequence[int], sizes: Sequence[int | None], least_gain: float = 1, lost: bool = False
) -> Trend:
    """A size of None is unknown. Stale pointers hide a changing part of what is `lost`, but the
    true size of that cannot wander, so more noise is allowed."""
    start = judged_from(times_ns)
    known = [(t, size) for t, size in list(zip(times_ns, sizes, strict=True))[start:] if size]
    if len(known) < FEWEST_POINTS or not any(sizes[-2:]):
        return Trend(Shape.FLAT)
    seconds, values = _without_outliers(*(np.array(known, np.float64) / [SECOND, 1]).T)
    span = seconds[-1] - seconds[0]
    rate = _slope(seconds, values)
    found = Trend(
        Shape.FLAT, rate, int(values[0]), int(values[-1]), int(span * SECOND), len(values)
    )
    gain = values[-1] - values[0]
    if min(gain, rate * span) < least_gain or span * SECOND < SHORTEST_NS:
        return found

    earlier = list(filter(None, sizes[:start]))
    if earlier and np.median(earlier) > values[0] + 0.1 * gain:
        return found  # It is only coming back to a size that it has had.
    steps = np.diff(values)
    chancy = len(values) < (_ENOUGH_POINTS if steps.min() < 0 else _ENOUGH_RISING)
    uneven = chancy and _scatter(seconds, values, rate) > _LARGEST_SCATTER * 0.6
    if uneven and steps.min() < 0:
        return found
    if steps.min() < -0.01 * gain and not _rises_through_noise(seconds, values, rate, lost):
        return found
    rates = steps / np.diff(seconds)
    usual = float(np.median(rates))
    # A table that doubles once must not set the rate of the objects in it.
    doubled = usual > 0 and steps.max() > gain / 3 and (steps > 0).all() and rate > 1.3 * usual
    found = found._replace(rate=usual if doubled else rate)
    shape = _shape(seconds, values, found.rate)
    return found._replace(shape=Shape.UNEVEN if uneven and shape == Shape.GROWING else shape)


def _shape(seconds: F64, values: F64, rate: float) -> Shape:
    """Of sizes that rise on the whole."""
    span, steps = seconds[-1] - seconds[0], np.diff(values)
    rises = seconds[1:][steps > 0.1 * rate * np.diff(seconds)]
    if len(rises) < min(3, len(steps)):
        return Shape.FLAT
    # Rare, large blocks make stairs, and the last stair may be as long as the others.
    stair = np.diff(rises).max()
    idle = seconds[-1] - rises[-1]
    if idle > 1.5 * stair and idle > span / 8:
        return Shape.STOPPED
    if rises[0] > seconds[0] + span / 2:
        return Shape.FLAT
    last_third = np.interp(seconds[-1] - span / 3, seconds, values)
    slower = values[-1] - last_third < 0.45 * rate * span / 3
    return Shape.SLOWING if slower and stair < span / 3 else Shape.GROWING


def _slope(seconds: F64, values: F64) -> float:
    """Theil and Sen's: the median of the slopes between all pairs."""
    early, late = np.triu_indices(len(values), 1)
    return float(np.median((values[late] - values[early]) / (seconds[late] - seconds[early])))


def _scatter(seconds: F64, values: F64, rate: float) -> float:
    """How far the sizes lie from their line, as a share of the gain."""
    residues, gain = values - rate * seconds, rate * (seconds[-1] - seconds[0])
    return float(np.quantile(abs(residues - np.median(residues)), 0.9) / gain)


def _rises_through_noise(seconds: F64, values: F64, rate: float, lost: bool) -> bool:
    early, late = np.triu_indices(len(values), 1)
    return bool(
        len(values) > FEWEST_POINTS + 1
        and (values[late] > values[early]).mean()
        >= (_RISING_PAIRS_IF_LOST if lost else _RISING_PAIRS)
        and _scatter(seconds, values, rate) <= _LARGEST_SCATTER * (2.5 if lost else 1)
        and values[-1] - values[0] >= _LEAST_NOISY_GAIN * values[0]
    )


def _without_outliers(seconds: F64, values: F64) -> tuple[F64, F64]:
    """One snapshot in five may be torn. It is left out if it is far from the line of the others."""
    residues = values - _slope(seconds, values) * seconds
    distances = abs(residues - np.median(residues))
    most = len(values) // 5 if len(values) > FEWEST_POINTS + 1 else 0
    kept = distances <= 5 * np.sort(distances)[-1 - most] + 1
    # If the last two agree, the size has really changed.
    return (seconds[kept], values[kept]) if kept[-2:].any() else (seconds, values)
