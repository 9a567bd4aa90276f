"""How much a function's cost differs between two runs when nothing has changed."""

import math
from statistics import NormalDist

import numpy as np

from ebpfprof.analysis.sample_pool import Part
from ebpfprof.common.arrays import F64

FALSE_ALARMS = 0.01
"""The chance that two runs of one program give any finding, if the noise is as modelled here."""

RUN_TO_RUN = 0.025
"""A function's cost against the others' varies this much with memory layout and neighbours."""
KERNEL_RUN_TO_RUN = 0.15
"""The kernel's work depends on what else the machine does, and on its free memory."""
PHASE_DRIFT = 0.04
"""The machine's speed wanders within a run, which tells on code that runs at different times."""

_MEDIAN_OF_SQUARE = 0.455
"""The median of the square of a standard normal variable."""


def threshold(comparisons: int) -> float:
    """How many standard deviations are beyond chance among so many tests (Bonferroni)."""
    return NormalDist().inv_cdf(1 - FALSE_ALARMS / 2 / max(comparisons, 1))


def evidence(a: F64, whole_a: float, b: F64, whole_b: float) -> F64:
    """The G statistic against `a` and `b` being one share of their wholes, all in samples."""
    pooled = (a + b) / (whole_a + whole_b)

    def term(seen: F64, expected: F64) -> F64:
        result: F64 = seen * np.log(np.maximum(seen, 1e-9) / np.maximum(expected, 1e-9))
        return result

    return 2 * (
        term(a, pooled * whole_a)
        + term(b, pooled * whole_b)
        + term(whole_a - a, (1 - pooled) * whole_a)
        + term(whole_b - b, (1 - pooled) * whole_b)
    )


def deviations(
    own: tuple[Part, Part], rest: tuple[Part, Part], g_statistic: float, *, kernel: bool
) -> float:
    """By how many standard deviations a function has moved against the rest."""
    parts = (*own, *rest)
    if min(part.weight for part in parts) <= 0:
        return math.sqrt(max(g_statistic, 0))
    shift = math.log(own[1].weight / own[0].weight * rest[0].weight / rest[1].weight)
    if g_statistic <= 0 or shift == 0:
        return 0.0
    sampling = max(shift**2 / g_statistic, sum(p.variance / p.weight**2 for p in parts))

    # How the function's timing departs from the rest's. What departs alike in both runs is the
    # program's own phases; the difference is noise, and the median ignores a moved phase border.
    a, b = (o.slices / o.weight - r.slices / r.weight for o, r in zip(own, rest, strict=True))
    unsteady = float(np.median((b - a) ** 2)) / _MEDIAN_OF_SQUARE * len(a)
    apart = float(np.abs(a + b).sum()) / 4

    # The median of ten is a rough estimate, so it counts only beyond what chance often gives.
    within = max(sampling, unsteady / 2)
    between = (KERNEL_RUN_TO_RUN if kernel else RUN_TO_RUN) ** 2 + (PHASE_DRIFT * apart) ** 2
    return abs(shift) / math.sqrt(within + between)


def beyond_drift(a: Part, b: Part, scale: float, drift: float, limit: float) -> bool:
    """Whether `b` times `scale` differs from `a` by more than the machine and chance explain."""
    low, high = sorted([(a.weight, a.variance), (b.weight * scale, b.variance * scale**2)])
    allowed = 1 + drift
    return high[0] - low[0] * allowed > limit * math.sqrt(high[1] + low[1] * allowed**2)


def smallest_visible(share: float, samples_a: int, samples_b: int, limit: float) -> float | None:
    """By how much a steady function with that share must grow to be found half of the time."""
    if min(samples_a, samples_b) * share < 5:
        return None
    sampling = (1 / samples_a + 1 / samples_b) / (share * (1 - share))
    return math.expm1(limit * math.sqrt(sampling + RUN_TO_RUN**2))
