"""Which lines' shares of a heap that was watched in windows are rough, and their ranges."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ebpfprof.common import text
from ebpfprof.recording.heap_facts import WINDOW_GROUPS
from ebpfprof.recording.labels import Label

STANDARD_ERRORS = 2.5
_PRECISE = 0.05
"""A share that may be further off than this is shown with its range."""

Amounts = Mapping[tuple[int, Label], int]
"""Allocated bytes, by a thread or a group of windows, and by line."""


class ShareRange(NamedTuple):
    """The least and the most that a line has of the allocated bytes."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"between {text.percent(self.low)} and {text.percent(self.high)}"


def rough_shares(
    by_thread: Amounts, by_group: Amounts, least: int, most: int, cut_off: Mapping[Label, int] = {}
) -> dict[Label, ShareRange]:
    """Largest first. `least` and `most` are the interval of the total.

    Each thread is scaled by its own estimate, which can be as far off as the total. A line's share
    is affected as far as the threads that run it differ from those that run the rest. To that
    comes the chance in what the windows met, and the most that each line allocated in the rest of
    the bursts that were `cut_off`.
    """
    threads, lines, apart = Counter[int](), Counter[Label](), defaultdict[Label, float](float)
    for (thread, line), amount in by_thread.items():
        threads[thread] += amount
        lines[line] += amount
    total = max(threads.total(), 1)
    for (thread, line), amount in by_thread.items():
        others = (threads[thread] - amount) / max(total - lines[line], 1)
        apart[line] += max(amount / max(lines[line], 1) - others, 0)
    unseen = sum(cut_off.values())
    most = max(most - unseen, total)
    worst = max(most / total, math.sqrt(most / max(least, 1)), 1)
    ranked, found = dict((+lines).most_common()), {}
    for (line, amount), chance in zip(ranked.items(), _chances(ranked, by_group), strict=True):
        factor, rest, share = worst ** apart[line], total - amount, amount / total
        below = math.hypot(share - amount / (amount + rest * factor), chance)
        above = math.hypot(amount / (amount + rest / factor) - share, chance)
        own = cut_off.get(line, 0)
        below = math.hypot(below, share - amount / (total + unseen - own))
        above = math.hypot(above, (amount + own) / (total + own) - share)
        if max(below, above) > _PRECISE:
            found[line] = ShareRange(max(share - below, 0), min(share + above, 1))
    return found


def _chances(lines: Mapping[Label, int], by_group: Amounts) -> list[float]:
    """How far chance may have moved each share, by a jackknife: each group is left out in turn."""
    rows = {line: row for row, line in enumerate(lines)}
    groups = np.zeros((len(rows), WINDOW_GROUPS))
    for (group, line), amount in by_group.items():
        if line in rows:
            groups[rows[line], group] = amount
    amounts = np.array([*lines.values()], float)[:, None]
    # The groups of [other] may hold more than the line, as they are cut back separately.
    groups *= amounts / np.maximum(groups.sum(axis=1, keepdims=True), amounts)
    # What no group holds, such as the time in which the probes stayed armed, is spread evenly.
    groups += (amounts - groups.sum(axis=1, keepdims=True)) / WINDOW_GROUPS
    without = amounts - groups
    errors = (without / np.maximum(without.sum(axis=0), 1)).std(axis=1) * (WINDOW_GROUPS - 1) ** 0.5
    return list(map(float, STANDARD_ERRORS * errors))
