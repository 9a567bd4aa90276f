"""The verdicts. Snapshots say what grows and who holds it, and the probes name the line."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from ebpfprof.analysis.heap.leaks import Holding, Leak, leaks, rank
from ebpfprof.analysis.heap.rules import Judgement, Verdict
from ebpfprof.analysis.heap.sites import AllocationSite
from ebpfprof.analysis.heap.usage import Heap, Usage
from ebpfprof.analysis.memory.growth import Growth, GrowthFinder
from ebpfprof.analysis.memory.sites import Evidence, attribute, evidence_of
from ebpfprof.analysis.memory.snapshots import Snapshots
from ebpfprof.analysis.memory.trend import Shape, Trend, can_judge, trend
from ebpfprof.common import text
from ebpfprof.common.snapshots import LOST, MAPPINGS, SMALL_ROOTS, UNHELD, Fate
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.recording.gc import HEAP_READINGS
from ebpfprof.recording.memory_facts import MemoryHistory

_VERDICTS = {
    Shape.GROWING: (Verdict.GROWING, ""),
    Shape.UNEVEN: (Verdict.INCONCLUSIVE, ", but unevenly; watch for longer"),
    Shape.SLOWING: (Verdict.INCONCLUSIVE, ", ever more slowly"),
    Shape.SLIGHT: (Verdict.INCONCLUSIVE, ", which is little for this process; watch for longer"),
    Shape.STOPPED: (Verdict.PLATEAU, ", and has levelled off"),
}
_LEAST_UNREAD = 1 << 20
_SLICES = 12
_UNSETTLED = 0.05


def find_leaks(heap: Heap, snapshots: Snapshots) -> list[Leak]:
    """Worst first. A native process with too few snapshots keeps the verdicts of the probes."""
    found, lineage = leaks(heap), heap.recording.lineage
    judged = (h for _, h in sorted(snapshots.histories.items()) if can_judge(h.times_ns))
    # A daemon's run begins its snapshots afresh. Until they tell, the last verdict stands.
    latest = {lineage.latest(history.process): history for history in judged}
    runtimes = {fact.process for fact in heap.recording.facts(DetectedRuntime).values()}
    for process, history in latest.items():
        own = [leak for leak in found if lineage.latest(leak.process.id) == process]
        found = [leak for leak in found if lineage.latest(leak.process.id) != process]
        found += _Judge(snapshots, history, own).leaks(history.process in runtimes)
    unjudged = set(map(lineage.latest, runtimes & snapshots.latest.keys())) - latest.keys()
    found = [_doubted(k) if lineage.latest(k.process.id) in unjudged else k for k in found]
    return sorted(found, key=rank)


def _doubted(leak: Leak) -> Leak:
    """The probes alone take a runtime's warm-up for a leak."""
    if leak.judgement.verdict != Verdict.GROWING:
        return leak
    doubt = "its sampled blocks stayed, but there are too few snapshots; watch for longer"
    return leak._replace(judgement=Judgement(Verdict.INCONCLUSIVE, doubt))


def unexplained(history: MemoryHistory) -> Trend | None:
    """The growth of the memory that lies in no heap that was read."""
    found = trend(history.times_ns, [parts.other for parts in history.parts], _LEAST_UNREAD)
    return found if found.shape == Shape.GROWING else None


class _Judge:
    def __init__(self, snapshots: Snapshots, history: MemoryHistory, probed: list[Leak]) -> None:
        self._recording = recording = snapshots.recording
        self._history = history
        self._process = recording.processes[recording.lineage.latest(history.process)]
        self._probed = {leak.site.caller: leak for leak in probed if leak.site}
        latest = snapshots.latest.get(history.process)
        holders = latest.snapshot.holders if latest else []
        self._evidence = evidence_of(recording, snapshots.sites(history.process), holders)
        stale = self._process.end_ns is None and not snapshots.is_current(history.process)
        self._age_ns = recording.duration_ns - history.times_ns[-1] if stale else 0
        self._has_native = any(parts.native_live for parts in history.parts)
        self._has_managed = any(parts.managed_live for parts in history.parts)

    def leaks(self, has_runtime: bool) -> list[Leak]:
        growths = GrowthFinder(self._history, has_runtime).find()
        found = [leak for growth in growths for leak in self._of_holder(growth)]
        named = {leak.site.caller for leak in found if leak.site}
        rest = (leak for line, leak in self._probed.items() if line not in named)
        checked = map(self._checked, rest)
        # A managed heap's own arenas would only repeat the verdicts on its holders.
        found += [
            k for k in checked if k.judgement.verdict == Verdict.GROWING or not self._has_managed
        ]
        return found + list(self._of_unread_collector())

    def _of_holder(self, growth: Growth) -> Iterator[Leak]:
        holder, kind = growth.holder, growth.type
        verdicts = {line: leak.judgement.verdict for line, leak in self._probed.items()}
        shares, stored_in, candidates = attribute(growth, self._evidence, verdicts)
        shape = growth.trend.shape
        confirmed = any(verdicts.get(site.caller) == Verdict.GROWING for site, _ in shares)
        verdict, remark = _VERDICTS[Shape.GROWING if shape == Shape.UNEVEN and confirmed else shape]
        if growth.taken_from:
            verdict, remark = Verdict.INCONCLUSIVE, f", but {growth.taken_from} shrank as fast"
        elif verdict == Verdict.GROWING and self._age_ns:
            verdict, remark = (
                Verdict.INCONCLUSIVE,
                f", but that was {text.duration(self._age_ns)} ago",
            )
        known = holder.fate == Fate.HELD and holder.path != SMALL_ROOTS
        subject = "what nothing points to" if holder.fate == Fate.LOST else "it"
        evidence = f"{subject} {_change(growth.trend)}{remark}"
        holding = Holding(
            holder.path if known else None,
            kind.name if kind else None,
            bool(kind and kind.managed),
            None if holder.fate == Fate.UNKNOWN else holder.fate == Fate.HELD,
            stored_in,
            candidates,
        )
        parts: Sequence[tuple[AllocationSite | None, float]] = shares
        for site, share in parts or [(None, 1)]:
            rate = growth.trend.rate * share if verdict == Verdict.GROWING else None
            judgement = Judgement(verdict, evidence, rate, growth.trend.points)
            probed = self._probed.get(site.caller) if site else None
            usage = probed.usage if probed else Usage()
            usage = usage._replace(live_bytes=round(growth.trend.last * share))
            yield Leak(self._process, site, judgement, usage, holding)

    def _checked(self, leak: Leak) -> Leak:
        """A line that no growing holder leads to."""
        assert leak.site
        in_heap = self._has_native and not leak.site.method.startswith(("mmap", "mremap"))
        if leak.judgement.verdict != Verdict.GROWING:
            # What snapshots have seen all of needs no row for a doubt of the probes.
            seen = in_heap or self._has_managed
            return leak._replace(judgement=leak.judgement._replace(blocks=0)) if seen else leak
        own = [each for each in self._evidence if each.site.caller == leak.site.caller]
        if not in_heap and (not self._has_managed or unexplained(self._history)):
            return leak._replace(holding=_of_strays(own))
        if best := max(own, key=lambda each: each.weight, default=None):
            sizes = (each.bytes for each in self._history.holders if each.path == best.path)
            change = trend(self._history.times_ns, next(sizes, [None] * len(self._history.parts)))
            return _not_confirmed(leak, best, change)
        doubt = "its sampled blocks stayed, but no snapshot found them under a holder that grows"
        return leak._replace(judgement=Judgement(Verdict.INCONCLUSIVE, doubt))

    def _of_unread_collector(self) -> Iterator[Leak]:
        """Collections may leave garbage behind, so the process must grow too."""
        reading = HEAP_READINGS["live_bytes"]
        times, sizes = self._recording.readings(reading, self._history.process)
        if self._has_managed or len(times) < _SLICES / 2:
            return
        slices = np.array_split(np.arange(len(times)), min(len(times), _SLICES))
        lowest = [int(own[sizes[own].argmin()]) for own in slices]
        live = trend(times[lowest].tolist(), sizes[lowest].astype(int).tolist(), _LEAST_UNREAD)
        first, *_, last = (parts.other + parts.shared for parts in self._history.parts)
        if live.shape == Shape.GROWING and last - first > (live.last - live.first) / 2:
            evidence = f"what collections leave {_change(live, 'reading')}"
            judgement = Judgement(Verdict.GROWING, evidence, live.rate, live.points)
            holding = Holding(managed=True, reachable=True)
            yield Leak(self._process, None, judgement, Usage(live_bytes=live.last), holding)


def _of_strays(found: list[Evidence]) -> Holding | None:
    """Stale words point to some blocks that are lost, so the majority decides."""
    paths = Counter[str]()
    for each in found:
        paths[each.path] += each.samples
    for path, samples in paths.most_common(1):
        if 2 * samples > paths.total():
            return Holding(None if path in (LOST, MAPPINGS) else path, reachable=path != LOST)
    return None


def _not_confirmed(leak: Leak, found: Evidence, change: Trend) -> Leak:
    """The probes say that the line's blocks stay. `change` is that of their holder."""
    evidence = "its blocks stay, but snapshots show no steady growth of them"
    judgement = Judgement(Verdict.PLATEAU, evidence, blocks=found.samples)
    if change.rate > 0 and change.last - change.first > _UNSETTLED * change.first:
        doubt = f"its blocks stay, and their holder {_change(change)}, but unevenly"
        judgement = Judgement(Verdict.INCONCLUSIVE, doubt, blocks=found.samples)
    holding = Holding(found.path, found.type, reachable=True)
    if found.path in UNHELD.values() or found.path == SMALL_ROOTS:
        holding = Holding(None, found.type, reachable=False if found.path == LOST else None)
    return leak._replace(judgement=judgement, holding=holding)


def _change(found: Trend, point: str = "snapshot") -> str:
    sizes = f"from {text.size(found.first)} to {text.size(found.last)}"
    return f"went {sizes} in {text.duration(found.span_ns)}, over {found.points} {point}s"
