"""The rules that turn one site's evidence into a verdict. When in doubt they say so."""

import itertools
import math
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.recording.heap_facts import SETTLING_SLICES, SLICES, Survivors

SHORTEST_NS = 9 * SECOND
"""A shorter watch gets no verdict."""
FIRST_JUDGED_SLICE = 5
"""Earlier slices of the watched time are not judged, so that caches can fill."""
STEPS = 6

_LEAST_GROWTH = 48 * 1024
_FEWEST_BLOCKS = 8
_FEWEST_UNDISPUTED = 5
"""The fewest blocks for a verdict, if none of the site was freed late or reused unseen."""
_SIGMAS = 3.3
_FEWEST_SAMPLES = 20
_LEAST_BELIEVED = 0.35
# So many blocks were due in a time without any, which chance does once in a thousand times.
_OVERDUE = 7


class Verdict(StrEnum):
    """Worst first."""

    GROWING = "growing"
    INCONCLUSIVE = "inconclusive"
    PLATEAU = "plateau"
    CHURN = "churn"


class Judgement(NamedTuple):
    verdict: Verdict
    evidence: str
    bytes_per_second: float | None = None
    blocks: int = 0
    """The samples that the verdict rests on."""
    least_bytes_per_second: float | None = None
    """Set where `bytes_per_second` rests on the whole process's growth, and may be too high."""


class Growth(NamedTuple):
    """How the whole process's heap grew in the judged time."""

    bytes_per_second: float
    """0 unless it grew in both halves."""
    blocks: float
    """Allocations less frees. It means something only if no call was missed."""
    least: float = 1
    """The least share of the windows' amounts that is real."""

    def can_hold(self, rate: float) -> bool:
        """Whether the heap grew enough for a leak of this rate. In doubt, it did not."""
        return 0 < rate * max(self.least, _LEAST_BELIEVED) <= 3 * self.bytes_per_second


class Levels(NamedTuple):
    """A site's live blocks at even steps through the judged time, when no call was missed."""

    blocks: list[int]
    sizes: list[int]
    weight: float
    """The blocks that one sample stands for."""
    freed_late: int


def steady_growth(times: np.ndarray, sizes: np.ndarray) -> float:
    """Bytes a second, or 0 unless the size grew in both halves of the time.

    Large blocks that come and go hide a slow leak, but not from the floor, the middle and the
    ceiling of the size all at once. The straightest of the three counts.
    """
    if len(times) < 5:
        return 0
    width = len(times) // 4
    starts = [0, (len(times) - width) // 2, len(times) - width]
    best, growth = 0.1, 0.0
    for level in (np.min, np.median, np.max):
        first, middle, last = (level(sizes[start : start + width]) for start in starts)
        evenness = min(middle - first, last - middle) / max(last - first, 1)
        if last - first >= _LEAST_GROWTH and evenness > best:
            best, growth = evenness, last - first
    return float(growth * SECOND / (times[starts[-1]] - times[0]))


def judge_survivors(
    found: Survivors, samples: int, span_ns: int, growth: Growth, armed_ns: Sequence[int] = ()
) -> Judgement:
    """The verdict when windows missed most frees. `armed_ns` has a figure for each slice."""
    settled = found.intact[: SLICES - SETTLING_SLICES]
    kept, died = sum(settled), found.freed_late + found.came_back_late
    settling = text.duration(span_ns * SETTLING_SLICES / SLICES)
    if found.recycled:
        returns = f"{text.counted(found.came_back, 'block')} looked unchanged but were reused"
        verdict = Verdict.CHURN if found.came_back >= kept else Verdict.INCONCLUSIVE
        return Judgement(verdict, returns)
    if died >= 3 and died > kept / 10:
        replaced = f"{died:,} of {kept + died:,} blocks that lasted {settling} were freed later"
        if not kept:
            return Judgement(Verdict.CHURN, replaced)
        # Then the others may have lasted only in appearance too, as musl's do between two checks.
        if found.came_back >= max(3, died / 20):
            doubt = f"{replaced}, but {found.came_back:,} that looked unchanged had been reused"
            return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=kept)
        if found.indistinct_late > died / 2:
            doubt = f"{replaced}, but their contents do not tell them from their successors"
            return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=kept)
        steady = died > kept / 3 and kept >= _FEWEST_BLOCKS and any(found.intact[-3:])
        return Judgement(Verdict.PLATEAU if steady else Verdict.INCONCLUSIVE, replaced, blocks=kept)
    if found.alike > kept:
        alike = text.counted(found.alike, "sampled block")
        doubt = f"{alike} looked unchanged, but another site may have taken their addresses"
        return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=kept)
    if not kept and samples >= _FEWEST_SAMPLES:
        return Judgement(Verdict.CHURN, f"none of {samples:,} sampled blocks stayed")
    if kept < (_FEWEST_BLOCKS if died or found.came_back else _FEWEST_UNDISPUTED):
        few = f"too few to tell: {kept} of {text.counted(samples, 'sampled block')} stayed"
        return Judgement(Verdict.INCONCLUSIVE, few, blocks=kept)

    # The last slice is left out, since its blocks may not have been checked yet.
    last = max(index for index, count in enumerate(found.intact[:-1]) if count)
    judged = settled[FIRST_JUDGED_SLICE:]
    thirds = [sum(judged[start : start + 3]) for start in (0, 3, 6)]
    quiet = SLICES - 2 - last
    dried_up = sum(settled[:-3]) >= 20 * (thirds[-1] + 1)
    if quiet * kept / (last + 1) > _OVERDUE or dried_up:
        stopped = f"{text.counted(kept, 'block')} stayed, but hardly any from the last seconds"
        if _windows_dried_up(found.intact, armed_ns):
            unseen = f"{stopped}, in which the probes got far less of --max-overhead"
            return Judgement(Verdict.INCONCLUSIVE, unseen, blocks=kept)
        if found.verifiable:
            return Judgement(Verdict.PLATEAU, stopped, blocks=kept)
        unsure = f"{stopped}; this allocator does not show whether they have been freed"
        return Judgement(Verdict.INCONCLUSIVE, unsure, blocks=kept)

    stayed = f"{text.counted(kept, 'sampled block')} unchanged for {settling} or more"
    if not _is_steady(found.intact, thirds):
        return Judgement(Verdict.INCONCLUSIVE, f"{stayed}, but not at a steady rate", blocks=kept)
    rate = staying_rate(found, span_ns)
    if not growth.can_hold(rate):
        doubt = f"{stayed}, but the heap has not grown to match"
        return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=kept)
    return Judgement(Verdict.GROWING, f"{stayed}, from all through the run", rate, kept)


def staying_rate(found: Survivors, span_ns: int) -> float:
    """Bytes a second, in the judged time, of the blocks that are still there."""
    judged = found.intact_bytes[FIRST_JUDGED_SLICE : SLICES - SETTLING_SLICES]
    return sum(judged) * SECOND * SLICES / (span_ns * len(judged))


def _windows_dried_up(intact: list[int], armed_ns: Sequence[int]) -> bool:
    """Once nine survivors in ten had come, the windows were too few to show many more."""
    if not any(armed_ns):
        return False
    kept = np.cumsum(intact[:-1])
    cut = int(kept.searchsorted(0.9 * kept[-1])) + 1
    before, after = armed_ns[:cut], armed_ns[cut:-1]
    due = kept[cut - 1] * sum(after) / max(sum(before), 1)
    fewer = 2 * sum(after) * len(before) <= sum(before) * len(after)
    return bool(fewer and due < _OVERDUE + 3 * (kept[-1] - kept[cut - 1]))


def _is_steady(intact: list[int], thirds: list[int]) -> bool:
    """There are old survivors and new ones, and no gap that chance does not explain."""
    judged, earlier = sum(thirds), sum(intact[:FIRST_JUDGED_SLICE])
    fewest_by_chance = judged / 3 - _SIGMAS * math.sqrt(judged * 2 / 9)
    if fewest_by_chance > 0:
        return all(thirds) and thirds[-1] >= min(judged / 9, fewest_by_chance)
    new = thirds[-1] or (thirds[-2] and any(intact[-SETTLING_SLICES:]))
    return bool(new) and any(intact[: SLICES // 2]) and judged >= max(3, earlier / 2)


def judge_levels(levels: Levels, samples: int, span_ns: int, growth: Growth) -> Judgement:
    """The verdict when the probes stayed armed, so that every free was seen."""
    blocks, sizes, weight = levels.blocks, levels.sizes, levels.weight
    gained, seconds = blocks[-1] - blocks[0], text.duration(span_ns)
    steps = [after - before for before, after in itertools.pairwise(sizes)]
    thirds = [steps[start] + steps[start + 1] for start in (0, 2, 4)]
    live = round(blocks[-1] / weight)
    change = f"live blocks went from {blocks[0]:,} to {blocks[-1]:,} in the last {seconds}"

    if gained >= _FEWEST_BLOCKS * weight and min(steps) >= 0 and min(thirds) > 0:
        rate = sum(steps) * SECOND / span_ns
        stopped = steps[-1] * 4 * STEPS < sum(steps) and gained > STEPS * 3 * _OVERDUE * weight
        if stopped or thirds[-1] * 7 < sum(thirds):
            return Judgement(Verdict.INCONCLUSIVE, f"{change}, ever more slowly", blocks=live)
        if levels.freed_late > gained / 10:
            doubt = f"{change}, but old ones are freed too"
            return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=live)
        # New blocks may just be replacing some from before the probes were there.
        if growth.blocks < gained / 2 and growth.bytes_per_second < rate / 2:
            doubt = f"{change}, but the heap has not grown to match"
            return Judgement(Verdict.INCONCLUSIVE, doubt, blocks=live)
        return Judgement(Verdict.GROWING, f"{change}, and never fell", rate, live)

    # One block may be in use at the moment of the last step.
    allocated, gaining = samples * weight, thirds[-1] > 0 and live > 1
    if min(blocks[-3:]) * 20 <= allocated and samples >= _FEWEST_SAMPLES and not gaining:
        return Judgement(Verdict.CHURN, f"{live:,} of {samples:,} sampled blocks are live")
    if blocks[-1] and abs(thirds[-1]) * 50 <= sizes[-1] and live >= _FEWEST_BLOCKS:
        return Judgement(Verdict.PLATEAU, f"{change}, and have levelled off", blocks=live)
    if min(steps) < 0 and max(blocks) * 5 <= allocated and samples >= _FEWEST_SAMPLES:
        return Judgement(Verdict.CHURN, f"{live:,} of {samples:,} sampled blocks are live")
    return Judgement(Verdict.INCONCLUSIVE, change, blocks=live)
