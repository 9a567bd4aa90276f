"""How far the heap's amounts can be trusted. Every view takes its words from here."""

import math
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

import msgspec

from ebpfprof.analysis.heap.shares import STANDARD_ERRORS, ShareRange
from ebpfprof.common import text
from ebpfprof.recording.heap_facts import Margin, Summary
from ebpfprof.recording.labels import Label

_SIGMAS = 3
_MOST_CHANCE = 2.0
_FEW_WINDOWS = 5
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
            words += "; some shares are rough: "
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


def is_windowed(summary: Summary) -> bool:
    return summary.mode == "windowed" and summary.samples > 0


def unwatched_share(summary: Summary) -> float:
    return summary.unwatched_ns / max(summary.end_ns + summary.unwatched_ns - summary.start_ns, 1)


def factors(margin: Margin) -> tuple[float, float]:
    """The least and the most that the truth is, in proportion to the estimate."""
    chance = math.exp(STANDARD_ERRORS * min(margin.chance, _MOST_CHANCE))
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
