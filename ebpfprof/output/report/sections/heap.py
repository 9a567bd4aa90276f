"""Who allocates from the native heap."""

from collections import Counter, defaultdict
from functools import cached_property
from typing import Any

import msgspec

from ebpfprof.analysis.heap.accuracy import Accuracy, Basis, unwatched_share
from ebpfprof.analysis.heap.histograms import Bucket, Histograms, histograms, median
from ebpfprof.analysis.heap.sites import place
from ebpfprof.analysis.heap.usage import Usage
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.layout import Line, Style, paragraph
from ebpfprof.output.report.section import Finding, Section, source_of
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.recording.labels import Label

_ROWS = 6
_JSON_ROWS = 200
_FEW_SAMPLES = 10
_FEW_WINDOWS = 30
_NOTABLE = 0.1
_WORTH_A_FINDING = 10**6
_COLUMNS = [
    Column("share", "SHARE", "share"),
    Column("bytes", "BYTES", "bytes"),
    Column("blocks", "BLOCKS", "count"),
    Column("live", "LIVE", "bytes"),
    Column("size", "SIZE", "id"),
    Column("lifetime", "LIFETIME", "id"),
    Column("caller", "", "name"),
]


class NativeHeap(Section):
    title = "HEAP"
    order = 45

    def lines(self, width: int) -> list[Line]:
        heap, total = self.subject.heap, self.subject.heap.total
        if not total.allocs:
            return []
        rows: list[list[Value]] = []
        for key, usage in self._ranked[:_ROWS]:
            size, lifetime = map(median, self._histograms[key])
            # A window sees only the frees of the shortest-lived blocks.
            lifetime = None if heap.mode == "windowed" else lifetime
            typical = size and f"<{text.size(size)}", lifetime and f"<{text.duration(lifetime)}"
            share = usage.alloc_bytes / max(total.alloc_bytes, 1)
            figures = share, usage.alloc_bytes, usage.allocs, usage.live_bytes
            rows.append([*figures, *typical, place(key[1])])
        summary = (
            f"{heap.accuracy.adverb}{text.size(total.alloc_bytes)} in "
            f"{text.counted(total.allocs, 'block')} allocated, "
            f"{text.size(total.live_bytes)} of it still live"
        )
        if total.left_bytes:
            summary += f", and {text.size(total.left_bytes)} more when it was last watched"
        if caveat := heap.accuracy.caveat:
            summary += f". The amounts are {caveat}."
        return paragraph(summary, width) + Table(_COLUMNS, rows).lines(width, Style.FAINT)

    def trust(self) -> list[str]:
        heap = self.subject.heap
        if not heap.collected:
            return []
        if not heap.summaries:
            return ["heap: no allocator probed"]
        return [f"heap: {heap.main.allocator_title}, {heap.mode}"]

    def notices(self) -> list[str]:
        heap, notices = self.subject.heap, []
        if heap.accuracy.basis is Basis.LOWER_BOUND and heap.total.allocs:
            notices.append(
                "The heap probes were armed in windows, and slowed the target while one was open. "
                "The heap profiles' totals are lower bounds, and busy phases and threads count for "
                "too little beside quiet ones. --heap exact counts every call, at a high cost."
            )
        elif heap.accuracy.basis is Basis.ROUGH and heap.total.allocs:
            notices.append(
                "The heap probes were armed in windows, which saw so few blocks that the totals "
                "may be far off, either way. Profile for longer, or raise --max-overhead."
            )
        elif heap.mode == "windowed" and not heap.total.allocs:
            notices.append(
                "The heap probes were armed in windows, and none of them met an allocation. There "
                "may have been some in between. Profile for longer, or raise --max-overhead."
            )
        if missed := max((summary.missed_ns for summary in heap.summaries.values()), default=0):
            notices.append(
                f"The heap probes stood back for {text.duration(missed)}. The calls of that time "
                "are missing, so live bytes may be too high and there are no leak verdicts."
            )
        late = [s.unwatched_ns for s in heap.summaries.values() if unwatched_share(s) > _NOTABLE]
        if late and max(late) > SECOND:
            notices.append(
                f"The heap was not watched in the last {text.duration(max(late))}. Unless another "
                "note says why, --max-overhead was used up: raise that, or switch other probes off."
            )
        if doubtful := self._thinly_sampled():
            notices.append(
                f"Few large blocks were sampled, so the shares are rough: {'; '.join(doubtful)}. "
                "Profile for longer, or raise --max-overhead."
            )
        elif 0 < heap.accuracy.windows < _FEW_WINDOWS and heap.total.allocs:
            notices.append(
                "There were few windows, so a site of rare, large blocks may be missing from the "
                "heap's shares. Profile for longer, or raise --max-overhead."
            )
        if untracked := sum(summary.untracked for summary in heap.summaries.values()):
            notices.append(
                f"The map of live blocks was full for {text.counted(untracked, 'block')}, which "
                "count as allocated and freed, and never as a leak. --heap sampled needs less room."
            )
        if unseen := sum(summary.unseen_addresses for summary in heap.summaries.values()):
            notices.append(
                f"The allocator passed {text.counted(unseen, 'sampled call')} on to code that is "
                "not probed. Their blocks count as allocated and freed, and never as a leak."
            )
        if lost := sum(summary.lost_frees for summary in heap.summaries.values()):
            notices.append(
                f"{text.counted(lost, 'free')} could not be counted, so live bytes are too high "
                "and there are no leak verdicts. Leave the profiler some CPU and memory."
            )
        if lost := self.recording.lost("alloc_space"):
            notices.append(
                f"The stacks of {text.counted(lost, 'heap call')} could not be read in time, and "
                "are shown as [lost]. Leave the profiler some CPU."
            )
        return notices

    def findings(self) -> list[Finding]:
        """A line counts once for all processes, such as the workers of a server."""
        lines = Counter[Label]()
        for (_, caller), usage in self._ranked:
            lines[caller] += usage.alloc_bytes
        if lines.total() < _WORTH_A_FINDING or not (caller := lines.most_common(1)[0][0]).is_code:
            return []
        share = text.percent(lines[caller] / lines.total())
        sentence = f"{share} of the allocated bytes come from {text.shorten(place(caller), 80)}."
        return [Finding(sentence, "alloc_space", **source_of(caller))]

    def thread_columns(self) -> list[tuple[Column, dict[int, float]]]:
        calls, sizes = defaultdict[int, float](int), defaultdict[int, float](int)
        for details in self.subject.heap.details.values():
            for _, thread, count, size, _ in details.frees:
                calls[thread] += count
                sizes[thread] += size
        columns = Column("free_calls", "FREES", "count"), Column("free_bytes", "FREED", "bytes")
        return list(zip(columns, (calls, sizes), strict=True)) if calls else []

    def document(self) -> dict[str, Any]:
        heap = self.subject.heap
        if not heap.collected:
            return {}
        unmeasured: Counter[str] = Counter()
        for (_, caller), usage in self._ranked:
            if not caller.is_code:
                unmeasured[caller.function] += usage.alloc_bytes
        document = {
            "allocator": heap.main.allocator,
            "allocator_details": heap.main.allocator_details or heap.main.allocator,
            "mode": heap.mode,
            "lower_bound": heap.accuracy.lower_bound,
            "estimate": _estimate(heap.accuracy),
            "overhead": heap.overhead,
            "start_s": heap.main.start_ns / SECOND,
            "end_s": heap.main.end_ns / SECOND,
            "samples": sum(summary.samples for summary in heap.summaries.values()),
            **(heap.total._asdict() if heap.summaries else dict.fromkeys(Usage._fields)),
            "unmeasured_bytes": unmeasured,
            "processes": [
                {"pid": self._pid(process), **msgspec.to_builtins(summary)}
                for process, summary in heap.summaries.items()
            ],
            "sites": [self._site(*entry) for entry in self._ranked[:_JSON_ROWS]],
        }
        return {"heap": document}

    @cached_property
    def _ranked(self) -> list[tuple[tuple[int, Label], Usage]]:
        heap, sums = self.subject.heap, defaultdict[tuple[int, Label], Usage](Usage)
        for (process, stack), usage in heap.usage.items():
            key = heap.site_key(process, stack)
            sums[key] = sums[key].plus(usage)
        return sorted(sums.items(), key=lambda item: (-item[1].alloc_bytes, place(item[0][1])))

    @cached_property
    def _histograms(self) -> dict[tuple[int, Label], Histograms]:
        return defaultdict(lambda: Histograms([], []), histograms(self.subject.heap))

    def _thinly_sampled(self) -> list[str]:
        heap, samples = self.subject.heap, Counter[tuple[int, Label]]()
        if heap.mode != "windowed":  # Otherwise every large block is sampled.
            return []
        for process, details in heap.details.items():
            for index, _, count, _ in details.sizes:
                samples[heap.site_key(process, details.stacks[index])] += count
        return [
            f"{text.shorten(place(key[1]), 60)} rests on {text.counted(samples[key], 'block')}"
            for key, usage in self._ranked[:_ROWS]
            if 0 < samples[key] < _FEW_SAMPLES and usage.alloc_bytes * 20 > heap.total.alloc_bytes
        ]

    def _pid(self, process: int) -> int | None:
        known = self.recording.processes.get(process)
        return known.pid if known else None

    def _site(self, key: tuple[int, Label], usage: Usage) -> dict[str, Any]:
        (process, caller), (sizes, lifetimes) = key, self._histograms[key]
        return {
            "pid": self._pid(process),
            **source_of(caller),
            **usage._asdict(),
            "sizes": list(map(Bucket._asdict, sizes)),
            "lifetimes_ns": list(map(Bucket._asdict, lifetimes)),
        }


def _estimate(accuracy: Accuracy) -> dict[str, Any] | None:
    if not (accuracy.bytes and accuracy.blocks):
        return None
    return {
        "alloc_bytes": accuracy.bytes._asdict(),
        "allocs": accuracy.blocks._asdict(),
        "windows": accuracy.windows,
    }


SECTION = NativeHeap
