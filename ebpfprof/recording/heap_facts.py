"""What the heap collector records besides its profiles. Each fact's key is a process id."""

from collections.abc import Container

import msgspec

from ebpfprof.recording.facts import Fact

HORIZON_NS = 600 * 10**9
"""Verdicts are about the last ten minutes."""
SLICES = 16
"""The period of the evidence is cut into this many."""
SETTLING_SLICES = 2
"""A block that is freed after it has lasted this long is freed late."""
WINDOW_GROUPS = 13
"""Windows are dealt into this many groups by number. It is a prime, as processes take turns."""


class Margin(msgspec.Struct):
    """How far a total that is estimated from windows may be off, in proportion to that total."""

    low: float = 1.0
    high: float = 1.0
    """The windows' own time is known only within bounds."""
    chance: float = 0.0
    """The standard error from what the windows happened to meet."""


class Summary(Fact):
    kind = "heap"
    allocator: str | None = None
    """One of a few fixed words, for scripts."""
    mode: str = "sampled"
    start_ns: int = 0
    end_ns: int = 0
    armed_ns: int = 0
    continuous_since_ns: int | None = None
    """No call has been missed from then to the end."""
    distortion: float = 0.0
    """The share of the windows that the target spent in probes."""
    interval_bytes: int = 0
    samples: int = 0
    untracked: int = 0
    """Sampled blocks that found no room in the map of live blocks."""
    unseen_addresses: int = 0
    """Sampled calls that left through a jump to unknown code, so their result was not seen."""
    lost_frees: int = 0
    unwatched_ns: int = 0
    """The time after `end_ns`, for which no window stands."""
    missed_ns: int = 0
    """For how long probes that have no budget were not armed."""
    cpu_ns: int = 0
    """The process's CPU time from `start_ns` to `end_ns`, if it has a budget."""
    windows: int = 0
    """The number of windows that saw an allocation."""
    margins: dict[str, Margin] = msgspec.field(default_factory=dict)
    """For "bytes" and "blocks". Without them, totals from windows are lower bounds."""
    allocator_details: str | None = None

    @property
    def allocator_title(self) -> str:
        return self.allocator_details or self.allocator or "unknown"


class Survivors(msgspec.Struct, array_like=True):
    """What became of one stack's blocks that outlived their windows."""

    stack: int
    intact: list[int]
    """How many still look allocated, for each slice of time in which they were allocated."""
    intact_bytes: list[int]
    """The bytes that those stand for."""
    freed_late: int
    came_back: int
    """Their addresses were seen again although they looked intact."""
    came_back_late: int
    verifiable: bool
    """The allocator marks a freed block, so one that looks intact is allocated."""
    alike: int = 0
    """Not among the intact: they look like blocks that another stack keeps, and may be those."""
    indistinct_late: int = 0
    """Freed late, but with no word of their own: each may have been a series of equal blocks."""

    @property
    def recycled(self) -> bool:
        """Looking intact means nothing here, since the blocks are reused with equal contents."""
        intact = sum(self.intact)
        late = self.came_back_late > max(min(3, intact // 10), self.freed_late // 4)
        return late or self.came_back > max(2, intact // 4, self.freed_late)


class Details(Fact):
    """Rows begin with an index of `stacks`. A bucket is the number of bits that a value needs."""

    kind = "heap.details"
    stacks: list[int] = msgspec.field(default_factory=list)
    sizes: list[tuple[int, int, int, int]] = msgspec.field(default_factory=list)
    """Stack, bucket of bytes, samples, blocks."""
    lifetimes: list[tuple[int, int, int, int]] = msgspec.field(default_factory=list)
    """Stack, bucket of nanoseconds, samples, blocks."""
    frees: list[tuple[int, int, int, int, int]] = msgspec.field(default_factory=list)
    """The freeing stack, thread id, calls, bytes, calls whose block was not being tracked."""
    survivors: list[Survivors] = msgspec.field(default_factory=list)
    evidence_start_ns: int = 0
    evidence_end_ns: int = 0
    armed_ns: list[int] = msgspec.field(default_factory=list)
    """For how long the probes were armed in each slice, if known."""
    groups: list[tuple[int, int, int]] = msgspec.field(default_factory=list)
    """Stack, group of windows, estimated bytes."""
    cut_off: list[tuple[int, int]] = msgspec.field(default_factory=list)
    """Stack, and the most bytes that it allocated unseen in bursts which the probes left."""

    def is_valid(self, processes: Container[int], stack_count: int) -> bool:
        histograms = self.sizes + self.lifetimes
        used = [row[0] for row in (*histograms, *self.frees, *self.groups, *self.cut_off)]
        used += [s.stack for s in self.survivors]
        return (
            all(0 <= stack < stack_count for stack in self.stacks)
            and all(0 <= index < len(self.stacks) for index in used)
            and len(self.armed_ns) in (0, SLICES)
            and all(0 <= row[1] <= 64 for row in histograms)
            and all(0 <= row[1] < WINDOW_GROUPS for row in self.groups)
            and all(0 <= row[-1] < 2**63 for row in (*self.groups, *self.cut_off))
            and all(len(s.intact) == len(s.intact_bytes) == SLICES for s in self.survivors)
        )
