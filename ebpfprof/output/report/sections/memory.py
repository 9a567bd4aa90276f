"""What the memory of the processes that got snapshots holds."""

from collections.abc import Iterator

from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report import memory
from ebpfprof.output.report.layout import Line, Span, Style, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity

_HOLDERS = 4
_OLD_NS = 10 * SECOND
_LEAST_LOST = 1 << 20


class MemorySection(Section):
    title = "MEMORY"

    def lines(self, width: int) -> list[Line]:
        if not (found := self.results.snapshots.contents):
            return []
        largest, *others = found
        age_ns = self.recording.duration_ns - (largest.time_s or 0) * SECOND
        lines = (
            [memory.headline(largest)]
            if len(self.recording.processes) > 1 or age_ns > _OLD_NS
            else []
        )
        if age_ns > _OLD_NS:
            lines[0].append(Span(f"   {text.duration(age_ns)} before the end", Style.FAINT))
        lines += memory.part_lines(largest, width) + memory.lost_lines(largest, width)
        lines += [line for remedy in memory.remedies(largest) for line in paragraph(remedy, width)]
        if holders := memory.holder_lines(largest, width, _HOLDERS):
            lines += paragraph("Held by:", width, Style.FAINT) + holders
        if others:
            rest = (
                f"--json has {text.counted(len(others), 'smaller process', 'smaller processes')}."
            )
            lines += paragraph(rest, width, Style.FAINT)
        return lines

    def findings(self) -> Iterator[Finding]:
        for each in self.results.snapshots.contents[:3]:
            for sentence in memory.advice(each, _LEAST_LOST):
                yield Finding(sentence, "held_space", severity=Severity.WARNING, pid=each.pid)

    def notices(self) -> list[str]:
        return [problem for each in self.results.snapshots.contents for problem in each.problems]
