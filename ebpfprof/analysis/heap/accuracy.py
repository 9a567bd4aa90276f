"""How far the heap's amounts can be trusted. Every view takes its words from here."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ebpfprof.common import text
from ebpfprof.recording.heap_facts import Margin, Summary
from ebpfprof.recording.labels import Label

_STANDARD_ERRORS = 2.5
_SIGMAS = 3
_MOST_CHANCE = 2.0
_FEW_WINDOWS = 5
_PRECISE = 0.05
"""A share that may be further off than this is shown with its range."""
_MOST_NAMED = 3


class Basis(Enum):
    COUNTED = auto()
    SAMPLED = auto()
    ESTIMATED = auto()
    """From windows, with an interval."""
    LOWER_BOUND = auto()
    """From windows that were scaled by wall time alone, in which a program runs slower."""
    ROUGH = auto()
    """Scaled in that way too, but from so few samples that it may be off either way."""


class Interval(msgspec.Struct):
    low: int
    high: int


class ShareRange(NamedTuple):
    """The least and the most that a line has of the allocated bytes."""

    low: float
    high: float

    def __str__(self) -> str:
        return f"between {text.percent(self.low)} and {text.percent(self.high)}"


class Allocated(NamedTuple):
    """What one process allocated."""

    summary: Summary
    bytes: int
    blocks: int


class Accuracy(NamedTuple):
    basis: Basis
    bytes: Interval | None = None
    blocks: Interval | None = None
    windows: int = 0
    rough_shares: Mapping[Label, ShareRange] = {}
    """The lines whose shares depend on how each thread's counts were scaled, largest first."""

    @property
    def lower_bound(self) -> bool:
        return self.basis in (Basis.LOWER_BOUND, Basis.ROUGH)

    @property
    def from_windows(self) -> bool:
        return self.basis not in (Basis.COUNTED, Basis.SAMPLED)

    @property
    def adverb(self) -> str:
        """The words before an amount at the start of a sentence, such as "About"."""
        words = {Basis.COUNTED: "", Basis.LOWER_BOUND: "At least ", Basis.ROUGH: "Very roughly "}
        return words.get(self.basis, "About ")

    @property
    def caveat(self) -> str | None:
        """What follows "amounts are", if they come from windows."""
        if self.bytes is None:
            return {Basis.LOWER_BOUND: "lower bounds", Basis.ROUGH: "very rough"}.get(self.basis)
        only = "only " if self.windows < _FEW_WINDOWS else ""
        words = (
            f"estimates from {only}{text.counted(self.windows, 'window')}: between "
            f"{text.size(self.bytes.low)} and {text.size(self.bytes.high)} were allocated in all"
        )
        if named := list(self.rough_shares.items())[:_MOST_NAMED]:
            words += "; each thread has its own estimate, so shares between threads are rough: "
            words += ", ".join(f"{text.shorten(of.location, 60)} has {span}" for of, span in named)
        return words


def accuracy(processes: Sequence[Allocated], *, exact: bool) -> Accuracy:
    windowed = [process.summary for process in processes if is_windowed(process.summary)]
    if not windowed:
        return Accuracy(Basis.COUNTED if exact else Basis.SAMPLED)
    if all(summary.margins for summary in windowed):
        windows = sum(max(summary.windows, 1) for summary in windowed)
        sizes, blocks = _interval(processes, "bytes"), _interval(processes, "blocks")
        return Accuracy(Basis.ESTIMATED, sizes, blocks, windows)
    surely_more = all(
        unwatched_share(summary) + summary.distortion > _SIGMAS / math.sqrt(summary.samples)
        for summary in windowed
    )
    return Accuracy(Basis.LOWER_BOUND if surely_more else Basis.ROUGH)


def rough_shares(
    amounts: Mapping[tuple[int, Label], int], bounds: Interval
) -> dict[Label, ShareRange]:
    """The range of each rough share, from the bytes by thread and line and their total's interval.

    Each thread is scaled by its own estimate, which can be as far off as the total. A line's share
    is affected as far as the threads that run it differ from those that run the rest.
    """
    threads, lines, apart = Counter[int](), Counter[Label](), defaultdict[Label, float](float)
    for (thread, line), amount in amounts.items():
        threads[thread] += amount
        lines[line] += amount
    total = max(threads.total(), 1)
    for (thread, line), amount in amounts.items():
        others = (threads[thread] - amount) / max(total - lines[line], 1)
        apart[line] += max(amount / max(lines[line], 1) - others, 0)
    worst = max(bounds.high / total, math.sqrt(bounds.high / max(bounds.low, 1)), 1)
    found = {}
    for line, amount in (+lines).most_common():
        factor, rest = worst ** apart[line], total - amount
        low, high = amount / (amount + rest * factor), amount / (amount + rest / factor)
        if max(high - amount / total, amount / total - low) > _PRECISE:
            found[line] = ShareRange(low, high)
    return found


def is_windowed(summary: Summary) -> bool:
    return summary.mode == "windowed" and summary.samples > 0


def unwatched_share(summary: Summary) -> float:
    return summary.unwatched_ns / max(summary.end_ns + summary.unwatched_ns - summary.start_ns, 1)


def factors(margin: Margin) -> tuple[float, float]:
    """The least and the most that the truth is, in proportion to the estimate."""
    chance = math.exp(_STANDARD_ERRORS * min(margin.chance, _MOST_CHANCE))
    return margin.low / chance, margin.high * chance


def _interval(processes: Sequence[Allocated], name: str) -> Interval:
    """Adds the processes' biases, which may all point one way, and their independent chances."""
    parts = [(getattr(p, name), p.summary.margins.get(name, Margin())) for p in processes]
    total = max(sum(amount for amount, _ in parts), 1)
    least = sum(amount * margin.low for amount, margin in parts) / total
    most = sum(amount * margin.high for amount, margin in parts) / total
    chance = math.hypot(*(amount * margin.chance for amount, margin in parts)) / total
    low, high = factors(Margin(least, most, chance))
    # A process that no window met may allocate as the others do.
    met = sum(p.summary.cpu_ns for p in processes if p.summary.samples)
    unmet = sum(p.summary.cpu_ns for p in processes if p.summary.margins and not p.summary.samples)
    return Interval(math.floor(total * low), math.ceil(total * high * (1 + unmet / max(met, 1))))
