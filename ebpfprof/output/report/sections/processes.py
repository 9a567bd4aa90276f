"""How the CPU time divides among programs, when there are several."""

from collections import Counter, defaultdict

from ebpfprof.output.report.layout import Line, Style
from ebpfprof.output.report.section import Section
from ebpfprof.output.report.table import Column, Table, Value

_ROWS = 6
_COLUMNS = [
    Column("share", "SHARE", "share"),
    Column("cpu_ns", "CPU", "nanoseconds"),
    Column("name", "NAME", "name"),
    Column("pids", "PID", "name"),
]


class ProcessSection(Section):
    title = "PROCS"

    def lines(self, width: int) -> list[Line]:
        weights: Counter[str] = Counter()
        pids = defaultdict(set)
        for process in (process for process in self.results.cpu.processes if process.cpu_ns):
            weights[process.name] += process.cpu_ns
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
