"""What leaks, who holds it, and which line allocates it."""

from collections import Counter
from collections.abc import Iterator, Sequence

from ebpfprof.analysis.heap.leaks import Leak, growth
from ebpfprof.analysis.heap.rules import SHORTEST_NS, Verdict
from ebpfprof.analysis.memory.leaks import unexplained
from ebpfprof.analysis.memory.trend import can_judge
from ebpfprof.common import text
from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.output.report.layout import Line, Span, Style, fit, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.recording.labels import Label

_ROWS = {Verdict.GROWING: 10, Verdict.INCONCLUSIVE: 3, Verdict.PLATEAU: 3, Verdict.CHURN: 0}
_CALLERS = 3
_INDENT = 25
_CAVEAT = "A cache that is still filling looks the same as a leak. If in doubt, watch for longer."
_UNRELEASED = "native code, such as an extension, has not released its references to them"
_FAULTS = "the page_faults profile has candidates"
_UNEXPLAINED = (
    "Yet memory grew by {}/s. Watch for longer, raise --max-overhead, or see in the page_faults "
    "profile who touches new pages."
)
_OUTSIDE = (
    "Yet memory outside the heaps that were read grew by {}/s. The page_faults profile shows who "
    "touches new pages."
)


class LeakSection(Section):
    title = "LEAKS"

    def lines(self, width: int) -> list[Line]:
        histories = self.results.snapshots.histories.values()
        judged = [history for history in histories if can_judge(history.times_ns)]
        heap = self.results.heap
        if not (self.results.leaks or judged):
            nothing = "No allocation was seen." if heap.summaries else "No allocator was probed."
            return paragraph(nothing, width) if self.recording.run.command == "leaks" else []
        if not judged and all(s.end_ns - s.start_ns < SHORTEST_NS for s in heap.summaries.values()):
            return paragraph("Too short to tell: verdicts take 10 s or more.", width, Style.FAINT)
        lines: list[Line] = []
        shown: Counter[Verdict] = Counter()
        counts = Counter(leak.judgement.verdict for leak in self.results.leaks)
        if not counts[Verdict.GROWING]:
            seen = "No holder or site" if judged else "No site"
            lines += paragraph(f"{seen} was seen growing.", width, Style.STRONG)
            outside = sum(found.rate for found in map(unexplained, judged) if found)
            if rate := outside if judged else growth(heap):
                doubt = _OUTSIDE if judged else _UNEXPLAINED
                lines += paragraph(doubt.format(text.size(rate)), width)
        for leak in self.results.leaks:
            verdict = leak.judgement.verdict
            notable = verdict == Verdict.GROWING or leak.judgement.blocks > 1
            if notable and shown[verdict] < _ROWS[verdict]:
                shown[verdict] += 1
                lines += self._rows(leak, width)
        rest = [f"{count:,} {verdict}" for verdict, count in (counts - shown).items()]
        if rest:
            sites = f"{'Other sites' if shown else 'Sites'}: {', '.join(rest)}."
            lines += paragraph(sites, width, Style.FAINT)
        unheld = any(k.judgement.bytes_per_second and not k.holding for k in self.results.leaks)
        return lines + (paragraph(_CAVEAT, width, Style.FAINT) if unheld else [])

    def notices(self) -> Iterator[str]:
        recording = self.recording
        few = [
            recording.processes[history.process]
            for history in self.results.snapshots.histories.values()
            if not can_judge(history.times_ns)
            and recording.processes[history.process].end_ns is None
        ]
        if few and recording.run.command == "leaks" and recording.duration_ns >= SHORTEST_NS:
            others = f" and {text.counted(len(few) - 1, 'other')}" if few[1:] else ""
            yield (
                f"{few[0].name} {few[0].pid}{others} got too few snapshots to tell which holders "
                "grow. Watch for longer with -d."
            )

    def findings(self) -> Iterator[Finding]:
        for leak in self.results.leaks[:3]:
            if leak.judgement.verdict == Verdict.GROWING:
                function, file, line = leak.site.caller.source if leak.site else (None,) * 3
                where = "held_space" if leak.holding else "inuse_space", function, file, line
                yield Finding(
                    _sentence(leak), *where, severity=Severity.PROBLEM, pid=leak.process.pid
                )

    def _no_line(self, leak: Leak) -> str:
        names = (each.runtime for each in self.results.runtimes if each.pid == leak.process.pid)
        remedies = (all_runtimes()[n].line_remedy for n in names if n in all_runtimes())
        return f"the allocating line is not known; {next(filter(None, remedies), _FAULTS)}"

    def _rows(self, leak: Leak, width: int) -> list[Line]:
        verdict, evidence, rate, *_ = leak.judgement
        site, holding = leak.site, leak.holding
        amount = text.size(leak.usage.live_bytes) if rate is None else f"+{text.size(rate)}/s"
        if rate is None and not holding and (accuracy := self.results.heap.accuracy).from_windows:
            amount = f"{'>' if accuracy.lower_bound else '~'}{amount}"
        line = site.caller.location if site else ""
        if site and site.wrappers:
            line += f" (via {text.shorten(site.wrappers[0], 30)})"
        name = _subject(leak) if holding else line
        if len(self.results.heap.summaries.keys() | self.results.snapshots.histories) > 1:
            name += f" in {leak.process.name} {leak.process.pid}"
        room, margin = max(width - _INDENT, 12), Span(" " * _INDENT)
        head = Span(f"{verdict.upper():<13}{amount:>10}  ", Style.WARNING if rate else Style.PLAIN)
        callers = _chain(site.above) if site and rate else ""
        notes = [(callers, Style.FAINT)]
        if holding:
            notes = [(f"allocated in {line} {callers}", Style.PLAIN)] if site else []
            if rate and holding.stored_in and not (site and site.caller == holding.stored_in[0]):
                first, *above = holding.stored_in
                notes.append((f"stored in {first.location} {_chain(above)}", Style.PLAIN))
            if rate and holding.managed and holding.reachable is False:
                notes.append((_UNRELEASED, Style.FAINT))
            if rate and not (site or holding.candidates or holding.stored_in):
                notes.append((self._no_line(leak), Style.FAINT))
            if rate and holding.candidates:
                places = text.alternatives([label.location for label in holding.candidates])
                notes.append((f"perhaps allocated in {places}", Style.FAINT))
        notes.append((evidence, Style.FAINT))
        rest = [[margin, *row] for note, style in notes for row in paragraph(note, room, style)]
        return [[head, Span(fit(name, room), Style.STRONG)], *rest]


def _chain(callers: Sequence[Label]) -> str:
    return "".join(f"<- {label.location} " for label in callers[:_CALLERS])


def _subject(leak: Leak) -> str:
    """Such as `Order, held by shop.PENDING`."""
    assert leak.holding
    held_by, kind, managed, reachable, *_ = leak.holding
    what = kind or ("the managed heap" if managed else "native blocks")
    if reachable is False:
        return f"{what}, lost"
    return f"{what}, held by {held_by}" if held_by else what


def _sentence(leak: Leak) -> str:
    site, judgement = leak.site, leak.judgement
    most = "up to " if judgement.least_bytes_per_second else ""
    rate = f"{most}about {text.size(judgement.bytes_per_second or 0)} a second"
    line = text.shorten(site.caller.location, 80) if site else None
    if leak.holding:
        subject = text.shorten(_subject(leak), 160)
        start = f"{line} is leaking" if line else "Memory grows by"
        return f"{start} {rate} ({subject}): {judgement.evidence}."
    return f"{line} is leaking {rate}, unless it fills a cache: {judgement.evidence}."
