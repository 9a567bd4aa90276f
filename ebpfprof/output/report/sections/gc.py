"""Garbage collection: how long it paused each program, and which code caused that."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from ebpfprof.analysis import pauses
from ebpfprof.analysis.gc import caveat, generation_figures
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Span, Style, fit, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.output.report.table import Column, Table
from ebpfprof.recording.gc import GcSummary, Generation
from ebpfprof.recording.labels import Label

_PROCESSES_SHOWN = 5
_WORTH_NAMING = 0.05
_LONG_PAUSE_NS = 10_000_000
_SPIKE_NS = 100_000_000
_LARGE_SHARE = 0.1
_COLUMNS = [
    Column("name", "", "name"),
    Column("count", "COUNT", "count"),
    Column("pauses", "PAUSES", "count"),
    Column("pause_ns", "TOTAL", "nanoseconds"),
    *(Column(f"{key}_pause_ns", key.upper(), "nanoseconds") for key in ("p50", "p99", "max")),
    Column("wall_share", "OF WALL", "share"),
]


class GcSection(Section):
    title = "GC"

    def lines(self, width: int) -> Iterator[Line]:
        summaries = self.results.gc.summaries
        active = [summary for summary in summaries if summary.paused_ns]
        for index, summary in enumerate((active or summaries)[:_PROCESSES_SHOWN]):
            if index:
                yield []
            yield from self._process_lines(summary, width)
        if (more := len(active) - _PROCESSES_SHOWN) > 0:
            rest = text.counted(more, "more process", "more processes")
            yield from paragraph(f"{rest} paused less: see --json.", width, Style.FAINT)
        observed = {(summary.process, summary.runtime) for summary in summaries}
        missed = [f for f in self.results.gc.unobserved if (f.process, f.runtime) not in observed]
        for title in dict.fromkeys(fact.title for fact in missed):
            yield from paragraph(f"{title}: not observed. The note below says why.", width)

    def findings(self) -> Iterator[Finding]:
        """The longest pause of all, and the largest share of wall time."""
        summaries = self.results.gc.summaries
        if seen := [(s, n, g) for s in summaries for n, g in enumerate(s.generations) if g.longest]:
            yield self._longest_pause(*max(seen, key=lambda each: each[2].longest[0].ns))
            busiest = summaries[0]
            if (share := busiest.share(busiest.paused_ns)) >= _LARGE_SHARE:
                yield self._large_share(busiest, share)

    def trust(self) -> Iterator[str]:
        if (coverage := self.results.gc.least_coverage) is not None:
            yield f"gc: windowed, {text.percent(coverage)} coverage"

    def notices(self) -> Iterator[str]:
        if lost := self.recording.lost("gc_pause"):
            yield (
                f"{text.counted(lost, 'GC event')} could not be read in time, so counts are too"
                " low. Set a --max-overhead, or leave the profiler some CPU."
            )

    def _longest_pause(self, summary: GcSummary, number: int, generation: Generation) -> Finding:
        pause = generation.longest[0]
        frames = pauses.trigger_of(self.recording, summary.pid, pause)
        sentence = (
            f"The longest GC pause of {summary.title} took {text.duration(pause.ns)}, "
            f"in {_generation_name(number, generation, 'generation')}"
        )
        if frames:
            sentence += f", triggered in {_chain(frames[:2], ', called from ')}"
        severity = Severity((pause.ns >= _LONG_PAUSE_NS) + (pause.ns >= _SPIKE_NS))
        function = frames[0].function if frames else None
        start, end = pauses.millisecond_of(pause)
        return Finding(
            f"{sentence}.", "gc_pause", function, start_ns=start, end_ns=end, severity=severity
        )

    def _large_share(self, summary: GcSummary, share: float) -> Finding:
        sentence = f"{summary.title} spends {text.percent(share)} of wall time in GC pauses"
        lines, _, total = pauses.heaviest(self.recording, "gc_pause", summary.pid)
        function = None
        for label, weight in lines.most_common(1):
            if label.is_code:
                sentence += f"; {label.location} triggers {text.percent(weight / total)} of it"
                function = label.function
        return Finding(f"{sentence}.", "gc_pause", function, severity=Severity.WARNING)

    def _process_lines(self, summary: GcSummary, width: int) -> Iterator[Line]:
        paused = text.percent(summary.share(summary.paused_ns))
        state = f"paused {paused} of wall time"
        if not summary.paused_ns:
            state = f"no collection in {text.duration(summary.armed_ns)}"
        yield [Span(fit(f"{self.results.gc.title(summary)}: {state}", width), Style.STRONG)]
        used = [(n, g) for n, g in enumerate(summary.generations) if g.collections or g.longest]
        if used:
            figures = generation_figures(summary)
            rows = [replace(figures[n], name=_generation_name(n, each)) for n, each in used]
            yield from Table.of(_COLUMNS, rows).lines(width)
        for sentence in self._evidence(summary, used):
            yield from paragraph(sentence, width, hang=2)
        yield from paragraph(caveat(summary) or "", width, Style.WARNING)

    def _evidence(self, summary: GcSummary, used: list[tuple[int, Generation]]) -> Iterator[str]:
        for number, generation in sorted(used, key=lambda each: -(each[1].max_pause_ns or 0))[:2]:
            for pause in generation.longest[:1]:
                when = f"{text.duration(pause.ns)} at {text.duration(pause.start_ns)}"
                if frames := self.results.gc.trigger(summary, number):
                    when += f", triggered in {_chain(frames[:3], ' <- ')}"
                yield f"Longest of {_generation_name(number, generation)}: {when}"
        lines, _, total = pauses.heaviest(self.recording, "gc_pause", summary.pid)
        if total:
            yield f"Pause time by trigger: {_shares(lines, total)}"
        lines, classes, total = pauses.allocations(self.recording, summary)
        if total:
            amount = text.size(total) if summary.allocated_bytes else text.counted(total, "object")
            yield f"{summary.allocation or 'Allocated'}, {amount}: {_shares(lines, total)}"
        if by_class := _shares(classes, total):
            yield f"By class: {by_class}"
        if survival := [*pauses.survival(self.recording, summary).items()][:4]:
            shares = (f"{text.percent(share)} from {line.location}" for line, share in survival)
            yield f"Survived their first collection: {', '.join(shares)}"
        sizes = (summary.heap_bytes, summary.peak_heap_bytes, summary.live_bytes)
        named = zip(sizes, ("at the end", "at most", "live"), strict=True)
        if parts := [f"{text.size(size)} {when}" for size, when in named if size is not None]:
            yield f"Heap: {', '.join(parts)}"


def _generation_name(number: int, generation: Generation, word: str = "gen") -> str:
    return f"{word} {number} ({generation.name})"


def _chain(frames: list[Label], separator: str) -> str:
    return separator.join(text.shorten(frame.location, 80) for frame in frames)


def _shares(weights: Counter[Label] | Counter[str], total: int) -> str:
    """The heaviest lines or classes, each with its share."""
    named = [(of.location if isinstance(of, Label) else of, w) for of, w in weights.most_common(4)]
    return ", ".join(
        f"{text.percent(weight / total)} {text.shorten(name, 60)}"
        for rank, (name, weight) in enumerate(named)
        if not rank or weight >= _WORTH_NAMING * total
    )
