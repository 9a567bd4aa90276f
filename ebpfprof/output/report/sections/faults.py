"""Which code touches new memory."""

from collections.abc import Iterator

from ebpfprof.analysis.hotspots import hotspots
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Span, named_row
from ebpfprof.output.report.section import Section

_ROWS = 3
_WORTH_A_ROW = 0.05
# Starting a program takes hundreds, and a thousand take a millisecond.
_WORTH_SHOWING = 2000


class FaultSection(Section):
    title = "FAULTS"

    def lines(self, width: int) -> Iterator[Line]:
        faults = self.results.faults
        if faults.count < _WORTH_SHOWING:
            return
        count = text.counted(faults.count, "page fault")
        yield [Span(f"{count}, {faults.per_second:,.0f} a second")]
        for spot in hotspots(faults.tree, _ROWS):
            if (share := spot.self_weight / faults.count) >= _WORTH_A_ROW:
                callers = "".join(f" <- {by.function}" for by, part in spot.callers if part > 0.5)
                yield named_row(f"{text.percent(share):>5}  ", spot.label.function, width, callers)
