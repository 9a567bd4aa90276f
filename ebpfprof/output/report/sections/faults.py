"""Which code touches new memory."""

from ebpfprof.analysis.hotspots import hotspots
from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit
from ebpfprof.output.report.section import Section

_ROWS = 3
_WORTH_A_ROW = 0.05
# Starting a program takes hundreds, and a thousand take a millisecond.
_WORTH_SHOWING = 2000


class FaultSection(Section):
    title = "FAULTS"
    order = 49

    def lines(self, width: int) -> list[Line]:
        if (total := self.results.faults.count) < _WORTH_SHOWING:
            return []
        rate = self.results.faults.per_second
        lines = [[Span(f"{text.counted(total, 'page fault')}, {rate:,.0f} a second")]]
        for spot in hotspots(self.results.faults.tree, _ROWS):
            if spot.self_weight >= _WORTH_A_ROW * total:
                share = f"{text.percent(spot.self_weight / total):>5}  "
                name = fit(spot.label.function, width - cells(share))
                callers = "".join(
                    f" <- {label.function}" for label, part in spot.callers if part > 0.5
                )
                room = width - cells(share + name)
                rest = Span(fit(callers, room) if room > 12 else "", Style.FAINT)
                lines.append([Span(share), Span(name, Style.STRONG), rest])
        return lines
