"""Which code touches new memory."""

from functools import cached_property
from typing import Any

from ebpfprof.analysis.hotspots import hotspots
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit
from ebpfprof.output.report.section import Section
from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

_ROWS = 3
_JSON_ROWS = 20
_WORTH_A_ROW = 0.05
# Starting a program takes hundreds, and a thousand take a millisecond.
_WORTH_SHOWING = 2000


class Faults(Section):
    title = "FAULTS"
    order = 49

    @cached_property
    def _tree(self) -> CallTree:
        return query.call_tree(self.recording, Selection("page_faults"))

    def lines(self, width: int) -> list[Line]:
        if (total := int(self._tree.total[0])) < _WORTH_SHOWING:
            return []
        rate = total * SECOND / max(1, self.recording.recorded_in(Selection("page_faults")))
        lines = [[Span(f"{text.counted(total, 'page fault')}, {rate:,.0f} a second")]]
        for spot in hotspots(self._tree, _ROWS):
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

    def document(self) -> dict[str, Any]:
        if "page_faults" not in self.recording.run.profiles:
            return {"page_faults": None}
        costs = self._tree.functions()
        functions = [
            {"function": label.text, "module": label.module or None, "self": own, "total": total}
            for label, own, total in costs[:_JSON_ROWS]
        ]
        skipped = sum(cost.self_weight for cost in costs if cost.label.text == "[skipped]")
        total = int(self._tree.total[0])
        return {"page_faults": {"count": total, "skipped": skipped, "functions": functions}}


SECTION = Faults
