"""How the CPU time divides among programs, when there are several."""

from collections import Counter, defaultdict
from typing import Any

from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value
from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection

_ROWS = 6
_COLUMNS = [
    Column("share", "SHARE", "share"),
    Column("cpu_ns", "CPU", "nanoseconds"),
    Column("name", "NAME", "name"),
    Column("pids", "PID", "name"),
]


class Processes(Section):
    title = "PROCS"
    order = 25

    def lines(self, width: int) -> list[Line]:
        weights: Counter[str] = Counter()
        pids = defaultdict(set)
        for process, weight, _ in query.process_totals(self.recording, Selection()):
            weights[process.name] += weight
            pids[process.name].add(process.pid)
        whole = weights.total()
        if sum(map(len, pids.values())) < 2 or whole <= 0:
            return []
        rows: list[list[Value]] = []
        for name, weight in weights.most_common(_ROWS):
            which = str(*pids[name]) if len(pids[name]) == 1 else f"{len(pids[name]):,} processes"
            rows.append([weight / whole, weight, name, which])
        if rest := sum(weight for _, weight in weights.most_common()[_ROWS:]):
            rows.append([rest / whole, rest, f"{len(weights) - _ROWS:,} more", ""])
        return Table(_COLUMNS, rows).lines(width, Style.FAINT)

    def document(self) -> dict[str, Any]:
        totals = {t.process.id: t for t in query.process_totals(self.recording, Selection())}
        latest, processes = self.recording.lineage.latest, self.recording.processes.values()
        idle = [query.ProcessTotal(p, 0, 0) for p in processes if latest(p.id) == p.id]
        listed = [*totals.values(), *(total for total in idle if total.process.id not in totals)]
        return {
            "processes": [
                {"pid": p.pid, "name": p.name, "labels": p.labels, "cpu_ns": cpu, "samples": count}
                for p, cpu, count in listed
            ]
        }


SECTION = Processes
