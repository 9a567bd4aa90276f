"""Who allocates from the native heap."""

from collections.abc import Iterator

from ebpfprof.analysis.heap.accuracy import Basis, unwatched_share
from ebpfprof.analysis.heap.lines import median
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.layout import Line, Style, paragraph
from ebpfprof.output.report.section import Finding, Section
from ebpfprof.output.report.table import Column, Table, Value

_ROWS, _NAMED = 6, 3
_FEW_WINDOWS = 30
_NOTABLE = 0.1
_WORTH_A_FINDING = 10**6
_COLUMNS = [
    Column("share", "SHARE", "share"),
    Column("range", "RANGE", "id"),
    Column("bytes", "BYTES", "bytes"),
    Column("blocks", "BLOCKS", "count"),
    Column("live", "LIVE", "bytes"),
    Column("size", "SIZE", "id"),
    Column("lifetime", "LIFETIME", "id"),
    Column("caller", "", "name"),
]


class HeapSection(Section):
    title = "HEAP"

    def lines(self, width: int) -> list[Line]:
        heap, total = self.results.heap, self.results.heap.total
        if not total.allocs:
            return []
        ranges, windowed = heap.accuracy.rough_shares, heap.mode == "windowed"
        columns = [column for column in _COLUMNS if ranges or column.key != "range"]
        by_caller = self.results.heap_lines.bytes_by_caller
        rows: list[list[Value]] = []
        for line in self.results.heap_lines.ranked[:_ROWS]:
            usage, size, lifetime = line.usage, median(line.sizes), median(line.lifetimes)
            # A window sees only the frees of the shortest-lived blocks.
            lifetime = None if windowed else lifetime
            typical = size and f"<{text.size(size)}", lifetime and f"<{text.duration(lifetime)}"
            share = usage.alloc_bytes / max(total.alloc_bytes, 1)
            part = usage.alloc_bytes / max(by_caller[line.caller], 1)  # Ranges span all processes.
            ends = (text.percent(part * end) for end in ranges.get(line.caller, ()))
            spread = [" to ".join(ends) or None] * bool(ranges)
            figures = share, *spread, usage.alloc_bytes, usage.allocs, usage.live_bytes
            rows.append([*figures, *typical, line.caller.location])
        summary = (
            f"{heap.accuracy.adverb}{text.size(total.alloc_bytes)} in "
            f"{text.counted(total.allocs, 'block')} allocated, "
            f"{text.size(total.live_bytes)} of it {'seen to be ' * windowed}still live"
        )
        if total.left_bytes:
            summary += f", and {text.size(total.left_bytes)} more when it was last watched"
        if caveat := heap.accuracy._replace(rough_shares={}).caveat:
            summary += f". The amounts are {caveat}."
        return paragraph(summary, width) + Table(columns, rows).lines(width, Style.FAINT)

    def trust(self) -> Iterator[str]:
        if (heap := self.results.heap).collected:
            yield heap.description if heap.summaries else "heap: no allocator probed"

    def notices(self) -> Iterator[str]:
        heap = self.results.heap
        if heap.accuracy.basis is Basis.LOWER_BOUND and heap.total.allocs:
            yield (
                "The heap probes were armed in windows, and slowed the target while one was open. "
                "The heap profiles' totals are lower bounds, and busy phases and threads count for "
                "too little beside quiet ones. --heap exact counts every call, at a high cost."
            )
        elif heap.accuracy.basis is Basis.ROUGH and heap.total.allocs:
            yield (
                "The heap probes were armed in windows, which saw so few blocks that the totals "
                "may be far off, either way. Profile for longer, or raise --max-overhead."
            )
        elif heap.mode == "windowed" and not heap.total.allocs:
            yield (
                "The heap probes were armed in windows, and none of them met an allocation. There "
                "may have been some in between. Profile for longer, or raise --max-overhead."
            )
        if missed := max((summary.missed_ns for summary in heap.summaries.values()), default=0):
            yield (
                f"The heap probes stood back for {text.duration(missed)}. The calls of that time "
                "are missing, so live bytes may be too high and there are no leak verdicts."
            )
        late = [s.unwatched_ns for s in heap.summaries.values() if unwatched_share(s) > _NOTABLE]
        if late and max(late) > SECOND:
            yield (
                f"The heap was not watched in the last {text.duration(max(late))}. Unless another "
                "note says why, --max-overhead was used up: raise that, or switch other probes off."
            )
        ranges = heap.accuracy.rough_shares
        widest_first = sorted(ranges, key=lambda line: ranges[line].low - ranges[line].high)
        if rough := [text.shorten(line.location, 60) for line in widest_first]:
            yield (
                f"The heap's windows leave the shares of {text.counted(len(rough), 'line')} rough: "
                f"{', '.join(rough[:_NAMED])}{' and others' * (len(rough) > _NAMED)}. Its tables "
                "give the ranges. Profile for longer, or raise --max-overhead."
            )
        elif 0 < heap.accuracy.windows < _FEW_WINDOWS and heap.total.allocs:
            yield (
                "There were few windows, so a site of rare, large blocks may be missing from the "
                "heap's shares. Profile for longer, or raise --max-overhead."
            )
        if untracked := sum(summary.untracked for summary in heap.summaries.values()):
            yield (
                f"The map of live blocks was full for {text.counted(untracked, 'block')}, which "
                "count as allocated and freed, and never as a leak. --heap sampled needs less room."
            )
        if unseen := sum(summary.unseen_addresses for summary in heap.summaries.values()):
            yield (
                f"The allocator passed {text.counted(unseen, 'sampled call')} on to code that is "
                "not probed. Their blocks count as allocated and freed, and never as a leak."
            )
        if lost := sum(summary.lost_frees for summary in heap.summaries.values()):
            yield (
                f"{text.counted(lost, 'free')} could not be counted, so live bytes are too high "
                "and there are no leak verdicts. Leave the profiler some CPU and memory."
            )
        if lost := self.recording.lost("alloc_space"):
            yield (
                f"The stacks of {text.counted(lost, 'heap call')} could not be read in time, and "
                "are shown as [lost]. Leave the profiler some CPU."
            )

    def findings(self) -> list[Finding]:
        lines = self.results.heap_lines.bytes_by_caller
        if lines.total() < _WORTH_A_FINDING or not (caller := lines.most_common(1)[0][0]).is_code:
            return []
        share = text.percent(lines[caller] / lines.total())
        if rough := self.results.heap.accuracy.rough_shares.get(caller):
            if rough.low < _NOTABLE:  # It may well lead by chance.
                return []
            share = f"About {share} ({rough})"
        sentence = f"{share} of the allocated bytes come from {text.shorten(caller.location, 80)}."
        return [Finding(sentence, "alloc_space", *caller.source)]
