"""Which functions cost more or less in B than in A, beyond the noise.

A faster or slower machine moves every function alike, so each is judged against the rest. The one
that best explains the difference is reported and its samples are set aside, until what is left
looks the same on both sides. So a change is reported once, and not again for each of its callers.

web/offline/ repeats this search, `sample_pool`, `noise` and `moves` for an HTML export, which has
no server. The cases in tests/vectors/ hold the two equal.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import msgspec
import numpy as np

from ebpfprof.analysis import comparability, moves, noise
from ebpfprof.analysis.matching import Matching
from ebpfprof.analysis.memory.changes import changed_holders
from ebpfprof.analysis.sample_pool import Part, SamplePool
from ebpfprof.common import snapshots
from ebpfprof.common.arrays import I64, Bools
from ebpfprof.common.units import SECOND
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

DEFAULT_DRIFT = 0.25
EXACT_DRIFT = 0.05
"""For amounts that do not depend on the machine's speed, such as bytes per operation."""
SMALLEST_CHANGE = 0.01
"""A smaller change than this share of the total is not reported."""

_MOST_CHANGES = 25
_MOST_TRIED = 200
_TIE = 4.0
"""A difference in the G statistic that is no reason to prefer one explanation."""

Pair = tuple[Part, Part]
"""The same code's samples in A and in B."""


class Side(NamedTuple):
    recording: Recording
    selection: Selection = Selection()
    ops: float | None = None
    """The operations done. Without them on both sides, costs are per second."""

    @property
    def seconds(self) -> float:
        """The time between a daemon's runs does not count."""
        return self.recording.recorded_in(self.selection) / SECOND


class Change(msgspec.Struct, frozen=True):
    function: str
    file: str | None
    caller: str | None
    with_callees: bool
    a: float
    b: float
    against_rest: float | None
    """The relative change once the change common to all other code is taken out."""
    growth: float
    """As a share of A's total: as measured or against the rest, whichever goes further."""
    without: list[str] = []
    """The callees that do not count, since they only moved here or away."""


class Comparison(msgspec.Struct, frozen=True):
    profile: str
    unit: str
    per: str | None
    """`second` or `operation`; None for a level profile without operations."""
    samples_a: int
    samples_b: int
    total_a: float
    total_b: float
    rest_change: float | None
    """The relative change of all the code that did not move against the rest."""
    rest_changed: bool
    """Whether that is more than the machine's drift explains."""
    sensitivity: float | None
    """The growth that a function with a tenth of the total needs in order to show."""
    findings: list[Change]
    """The greatest growth first, then the greatest saving, then what only moved with the rest."""
    caveats: list[str] = []
    """What was not recorded or cannot be told apart, each with its remedy."""
    counted: bool = False
    """The amounts come from snapshots, and so have no noise of sampling."""


class _Candidate(NamedTuple):
    function: int
    callees: bool
    evidence: float
    grew: bool
    without: tuple[int, ...] = ()

    def nodes_in(self, pool: SamplePool) -> Bools:
        return pool.nodes_of(self.function, callees=self.callees, without=self.without)


def compare(a: Side, b: Side, drift: float | None = None) -> Comparison:
    """`drift` is how far all costs may move together before that counts as a change."""
    if a.selection.profile == snapshots.PROFILE:
        return _compare_holders(a, b)
    matching, profile = Matching(a.recording, b.recording), a.selection.profile
    a, b = matched(matching, a, b)
    if drift is None:
        exact = all(s.ops and comparability.counts_exactly(s.recording, profile) for s in (a, b))
        drift = EXACT_DRIFT if exact else DEFAULT_DRIFT
    sides = {"the recording": a} if a.recording is b.recording else {"A": a, "B": b}
    caveats = [
        gap for name, s in sides.items() for gap in comparability.gaps(s.recording, profile, name)
    ]
    if a.recording is not b.recording:
        caveats += comparability.blind_spots(matching, query.call_tree(b.recording, b.selection))
    return msgspec.structs.replace(_Search(a, b, matching, drift).run(), caveats=caveats)


def _compare_holders(a: Side, b: Side) -> Comparison:
    trees = [query.call_tree(side.recording, side.selection) for side in (a, b)]
    first, second = (int(tree.total[0]) for tree in trees)
    findings = [
        Change(path, None, None, False, before, after, None, (after - before) / max(first, 1))
        for path, before, after in changed_holders(trees[0], trees[1], SMALLEST_CHANGE * first)
    ]
    return Comparison(
        profile=snapshots.PROFILE,
        unit="bytes",
        per=None,
        samples_a=int(first > 0),
        samples_b=int(second > 0),
        total_a=first,
        total_b=second,
        rest_change=None,
        rest_changed=False,
        sensitivity=10 * SMALLEST_CHANGE,
        findings=findings[:_MOST_CHANGES],
        counted=True,
    )


def matched(matching: Matching, a: Side, b: Side) -> tuple[Side, Side]:
    """The two sides, without the inlined functions that only one of them has."""
    first, second = matching.recordings
    return a._replace(recording=first), b._replace(recording=second)


class _Search:
    def __init__(self, a: Side, b: Side, matching: Matching, drift: float) -> None:
        numbers: dict[Label, int] = {}
        self.a = SamplePool(a.recording, a.selection, matching.label, numbers)
        self.b = SamplePool(b.recording, b.selection, matching.label, numbers)
        self.labels = list(numbers)
        self.profile, self.drift = a.selection.kind, drift
        self.whole_jobs = all(
            side.recording.run.command == "run" and pool.duration_ns == side.recording.duration_ns
            for side, pool in ((a, self.a), (b, self.b))
        )
        self.per: str | None
        if a.ops and b.ops:
            self.per, self.units = "operation", (a.ops, b.ops)
        elif self.profile.level:
            self.per, self.units = None, (1, 1)
        else:
            self.per, self.units = "second", (a.seconds or 1, b.seconds or 1)
        self.total_a, self.total_b = self.a.weight / self.units[0], self.b.weight / self.units[1]
        self.limit = noise.threshold(self._count_tests())

    def run(self) -> Comparison:
        everything = self._rest()
        moved: list[tuple[_Candidate, Pair]] = []
        while len(moved) < _MOST_CHANGES and (found := self._next()):
            moved.append((found, self._set_aside(found)))

        rest = self._rest()
        rest_a, rest_b = self._costs(rest)
        factor = rest_b / rest_a if rest_a > 0 and rest_b > 0 else None
        # Beside a side without samples, everything would look new or gone.
        rest_changed = (
            min(self.a.samples, self.b.samples) > 0
            and self._beyond_drift(rest)
            and not (factor and self._is_only_paced(everything, rest))
        )
        changes = [self._change(found, parts, factor, rest_changed) for found, parts in moved]
        changes.sort(key=lambda c: ((c.against_rest or c.growth) < 0, -abs(c.growth)))
        if rest_changed:
            changes += self._moved_with_rest()
        return Comparison(
            profile=self.profile.name,
            unit=self.profile.unit,
            per=self.per,
            samples_a=self.a.samples,
            samples_b=self.b.samples,
            total_a=self.total_a,
            total_b=self.total_b,
            rest_change=factor and factor - 1,
            rest_changed=rest_changed,
            sensitivity=noise.smallest_visible(0.1, self.a.samples, self.b.samples, self.limit),
            findings=changes,
        )

    def _is_only_paced(self, everything: Pair, rest: Pair) -> bool:
        """Whether the rest's cost per second moved only because it got more or less of the time.

        It does in a program that is always busy, when one function takes another share; and in a
        job that does the same work in another time, as when it has to compete for the CPU.
        """
        if self.per != "second":
            return False
        same_work = not noise.beyond_drift(*rest, 1, self.drift, self.limit)
        return (self.whole_jobs and same_work) or not self._beyond_drift(everything)

    def _count_tests(self) -> int:
        """Functions that have the very same samples, as a wrapper and its callee, are one test."""
        tests = set()
        for callees in (False, True):
            (a, whole_a), (b, whole_b) = self._weights(callees)
            large = (a >= SMALLEST_CHANGE * whole_a) | (b >= SMALLEST_CHANGE * whole_b)
            tests |= set(zip(a[large].tolist(), b[large].tolist(), strict=True))
        return len(tests)

    def _weights(self, callees: bool) -> list[tuple[I64, int]]:
        return [pool.costs(len(self.labels), callees=callees) for pool in (self.a, self.b)]

    def _candidates(self) -> Iterator[_Candidate]:
        for callees in (False, True):
            (a, whole_a), (b, whole_b) = self._weights(callees)
            if min(whole_a, whole_b) > 0:
                for function, evidence, grew in self._notable(a, whole_a, b, whole_b):
                    if self.labels[function].is_code:
                        yield _Candidate(function, callees, evidence, grew)

    def _notable(
        self, a: I64, whole_a: float, b: I64, whole_b: float
    ) -> Iterator[tuple[int, float, bool]]:
        """For each weight whose share differs: its index, its G statistic and whether it grew."""
        unit_a, unit_b = self.a.sample_weight, self.b.sample_weight
        evidence = noise.evidence(a / unit_a, whole_a / unit_a, b / unit_b, whole_b / unit_b)
        shift = b / whole_b - a / whole_a
        large = np.abs(shift) * whole_a >= SMALLEST_CHANGE * self.a.weight
        for index in np.flatnonzero(large & (evidence >= self.limit**2)).tolist():
            yield index, evidence[index], bool(shift[index] > 0)

    def _next(self) -> _Candidate | None:
        """The best explanation of what still differs, once code that only moved is left out."""
        candidates, deviations = list(self._candidates()), cache(self._deviations)
        while (best := self._best(candidates, deviations)) and best.callees and not best.without:
            if (moved := self._moved_callees(best)) == ():
                break
            candidates.remove(best)
            if moved:
                candidates += self._weighed(best._replace(without=moved))
        return best

    def _moved_callees(self, candidate: _Candidate) -> tuple[int, ...] | None:
        less, more = (0, 1) if candidate.grew else (1, 0)
        pools, least = (self.a, self.b), self.units[more] / self.units[less] / (1 + self.drift)
        return moves.moved_callees(
            candidate.function, pools[more], pools[less], len(self.labels), least
        )

    def _weighed(self, candidate: _Candidate) -> Iterator[_Candidate]:
        """Yields the candidate with its G statistic computed again, unless that is too small."""
        own, rest = self._split(candidate)
        a, b = (np.array([part.weight], np.int64) for part in own)
        whole_a, whole_b = (one.weight + other.weight for one, other in zip(own, rest, strict=True))
        for _, evidence, grew in self._notable(a, whole_a, b, whole_b):
            yield candidate._replace(evidence=evidence, grew=grew)

    def _best(
        self, candidates: list[_Candidate], deviations: Callable[[_Candidate], float]
    ) -> _Candidate | None:
        ranked = sorted(candidates, key=lambda candidate: -candidate.evidence)
        ties: list[_Candidate] = []
        for candidate in ranked[:_MOST_TRIED]:
            if ties and candidate.evidence < ties[0].evidence * 0.95 - _TIE:
                break
            if deviations(candidate) >= self.limit:
                ties.append(candidate)
        if not ties:
            return None
        # "This grew" and "all else shrank" fit equally well. Counted operations tell which it was.
        directions = {tie.grew: tie for tie in reversed(ties)}
        grew = max(directions)
        if self.per != "second":
            grew = min(directions, key=lambda way: self._rest_movement(directions[way]))
        pool = self.b if grew else self.a
        chosen = (tie for tie in ties if tie.grew == grew)
        return max(chosen, key=lambda tie: (pool.mean_depth(tie.function), not tie.callees))

    def _split(self, candidate: _Candidate) -> tuple[Pair, Pair]:
        own, rest = [], []
        for pool in (self.a, self.b):
            nodes = candidate.nodes_in(pool)
            own.append(pool.part(nodes))
            rest.append(pool.part(pool.scope(callees=candidate.callees) & ~nodes))
        return (own[0], own[1]), (rest[0], rest[1])

    def _deviations(self, candidate: _Candidate) -> float:
        kernel = self.labels[candidate.function].kind == "kernel"
        return noise.deviations(*self._split(candidate), candidate.evidence, kernel=kernel)

    def _rest_movement(self, candidate: _Candidate) -> float:
        a, b = self._costs(self._split(candidate)[1])
        return abs(a - b) / max(a + b, 1e-300)

    def _set_aside(self, candidate: _Candidate) -> Pair:
        own, _ = self._split(candidate)
        for pool in (self.a, self.b):
            pool.remove(candidate.nodes_in(pool))
        return own

    def _moved_with_rest(self) -> Iterator[Change]:
        (a, _), (b, _) = self._weights(callees=False)
        shifts = np.abs(b / self.units[1] - a / self.units[0])
        for function in (-shifts).argsort(kind="stable")[:_MOST_CHANGES].tolist():
            if shifts[function] > SMALLEST_CHANGE * self.total_a:
                candidate = _Candidate(function, False, 0, False)
                own, _ = self._split(candidate)
                if self._beyond_drift(own, drift=0):
                    yield self._change(candidate, own, None, rest_changed=True)

    def _rest(self) -> Pair:
        return self.a.part(self.a.scope(callees=False)), self.b.part(self.b.scope(callees=False))

    def _costs(self, parts: Pair) -> tuple[float, float]:
        return parts[0].weight / self.units[0], parts[1].weight / self.units[1]

    def _beyond_drift(self, parts: Pair, drift: float | None = None) -> bool:
        allowed = self.drift if drift is None else drift
        return noise.beyond_drift(*parts, self.units[0] / self.units[1], allowed, self.limit)

    def _change(
        self, found: _Candidate, parts: Pair, factor: float | None, rest_changed: bool
    ) -> Change:
        a, b = self._costs(parts)
        growth = b - a
        if factor and not rest_changed:
            growth = (max if found.grew else min)(growth, b / factor - a)
        label = self.labels[found.function]
        caller = (self.b if b else self.a).main_caller(found.function)
        return Change(
            function=label.text,
            file=label.file or None,
            caller=caller.text if caller else None,
            with_callees=found.callees,
            a=a,
            b=b,
            against_rest=b / factor / a - 1 if a and factor else None,
            growth=growth / (self.total_a or self.total_b),
            without=sorted(self.labels[callee].text for callee in found.without),
        )
