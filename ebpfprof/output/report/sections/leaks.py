"""Which allocation sites leak."""

from collections import Counter
from collections.abc import Iterator

from ebpfprof.analysis.heap.leaks import Leak, growth
from ebpfprof.analysis.heap.rules import SHORTEST_NS, Verdict
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Span, Style, fit, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity

_ROWS = {Verdict.GROWING: 10, Verdict.INCONCLUSIVE: 3, Verdict.PLATEAU: 3, Verdict.CHURN: 0}
_CALLERS = 3
_INDENT = 25
_CAVEAT = "A cache that is still filling looks the same as a leak. If in doubt, watch for longer."
_UNEXPLAINED = (
    "Yet memory grew by {}/s. Watch for longer, raise --max-overhead, or see in the page_faults "
    "profile who touches new pages."
)


class LeakSection(Section):
    title = "LEAKS"

    def lines(self, width: int) -> list[Line]:
        heap = self.results.heap
        if not self.results.leaks:
            nothing = "No allocation was seen." if heap.summaries else "No allocator was probed."
            return paragraph(nothing, width) if self.recording.run.command == "leaks" else []
        if all(s.end_ns - s.start_ns < SHORTEST_NS for s in heap.summaries.values()):
            return paragraph("Too short to tell: verdicts take 10 s or more.", width, Style.FAINT)
        lines: list[Line] = []
        shown: Counter[Verdict] = Counter()
        counts = Counter(leak.judgement.verdict for leak in self.results.leaks)
        if not counts[Verdict.GROWING]:
            lines += paragraph("No site was seen growing.", width, Style.STRONG)
            if rate := growth(heap):
                lines += paragraph(_UNEXPLAINED.format(text.size(rate)), width)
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
        return lines + (paragraph(_CAVEAT, width, Style.FAINT) if counts[Verdict.GROWING] else [])

    def findings(self) -> Iterator[Finding]:
        for process, site, judgement, _ in self.results.leaks[:3]:
            if judgement.verdict == Verdict.GROWING:
                sentence = (
                    f"{text.shorten(site.caller.location, 80)} is leaking "
                    f"{'up to ' if judgement.least_bytes_per_second else ''}about "
                    f"{text.size(judgement.bytes_per_second or 0)} a second, unless it fills a "
                    f"cache: {judgement.evidence}."
                )
                where = "inuse_space", *site.caller.source
                yield Finding(sentence, *where, severity=Severity.PROBLEM, pid=process.pid)

    def _rows(self, leak: Leak, width: int) -> list[Line]:
        verdict, evidence, rate, *_ = leak.judgement
        amount = text.size(leak.usage.live_bytes) if rate is None else f"+{text.size(rate)}/s"
        if rate is None and (accuracy := self.results.heap.accuracy).from_windows:
            amount = f"{'>' if accuracy.lower_bound else '~'}{amount}"
        name = leak.site.caller.location
        if leak.site.wrappers:
            name += f" (via {text.shorten(leak.site.wrappers[0], 30)})"
        if len(self.results.heap.summaries) > 1:
            name += f" in {leak.process.name} {leak.process.pid}"
        room, margin = max(width - _INDENT, 12), Span(" " * _INDENT)
        style = Style.WARNING if rate else Style.PLAIN
        head = Span(f"{verdict.upper():<13}{amount:>10}  ", style)
        callers = "".join(f"<- {label.location} " for label in leak.site.above[:_CALLERS])
        notes = [callers, evidence] if rate else [evidence]
        rest = [[margin, *line] for note in notes for line in paragraph(note, room, Style.FAINT)]
        return [[head, Span(fit(name, room), Style.STRONG)], *rest]
