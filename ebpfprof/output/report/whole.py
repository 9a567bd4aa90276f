"""The report as a whole: a headline, how far it can be trusted, and then each section."""

from typing import Any

import msgspec

from ebpfprof.analysis.overhead import overhead
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, flow, paragraph
from ebpfprof.output.report.section import Finding, Subject
from ebpfprof.output.report.sections import SECTIONS
from ebpfprof.recording import query
from ebpfprof.recording.facts import Notice
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MARGIN = 7
_MOST_MODULES = 4
_DAMAGED = (
    "Some `{}` figures of this recording are damaged, and left out."
    " If it is a copy, copy it again; else record again."
)
_UNFINISHED = (
    "This recording is unfinished: the profiler is still running, or it was killed."
    " It holds the first {}."
)


class Report:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording
        self.subject = Subject(recording)
        self.sections = [section(self.subject) for section in SECTIONS]

    def lines(self, width: int) -> list[Line]:
        lines = self.header(width)
        for section in sorted(self.sections, key=lambda section: not section.leads):
            lines += _with_margin(section.title, section.lines(width - _MARGIN))
        notices = self.notices()
        if not self.recording.finished:
            notices.insert(0, _UNFINISHED.format(text.duration(self.recording.duration_ns)))
        for index, notice in enumerate(notices):
            note = _with_margin("NOTE", paragraph(notice, width - _MARGIN, Style.WARNING))
            lines += note[1:] if index else note
        return lines

    def header(self, width: int) -> list[Line]:
        """Who was profiled, and how far any figure below can be trusted."""
        return [self._headline(width), *flow(self.trust(), " | ", width)]

    def trust(self) -> list[str]:
        phrases = [phrase for section in self.sections for phrase in section.trust()]
        if (paid := overhead(self.recording)) is not None:
            phrases.append(f"overhead {text.percent(paid)}")
        # What retention has deleted is not missed.
        if down := sum(end - start for start, end in self.recording.gaps() if start):
            phrases.append(f"not recording for {text.duration(down)}")
        return phrases

    def notices(self) -> list[str]:
        told = [notice.text for notice in self.recording.facts(Notice).values()]
        told += map(_DAMAGED.format, self.recording.damaged_facts())
        own = [notice for section in self.sections for notice in section.notices()]
        return [notice for notice in dict.fromkeys(told + own) if notice]

    def findings(self) -> list[Finding]:
        """The worst first."""
        found = [finding for section in self.sections for finding in section.findings()]
        return sorted(found, key=lambda finding: -finding.severity)

    def document(self) -> dict[str, Any]:
        run = self.recording.run
        document: dict[str, Any] = {
            "duration_s": self.recording.recorded_ns / SECOND,
            "gaps": [
                {"start_s": start / SECOND, "end_s": end / SECOND}
                for start, end in self.recording.gaps()
            ],
            "finished": self.recording.finished,
            "started_unix_s": run.started_unix_ns / SECOND,
            "command": run.command,
            "settings": run.settings,
            "host": run.host,
            "profiles": run.profiles,
            "overhead": overhead(self.recording),
            "profiler": self.subject.readings,
            # Scripts rely on these keys, whether or not a section has something to put there.
            "heap": {"allocator": None, "mode": "off"},
            "leaks": [],
            "runtimes": [],
            "gc": [],
        }
        for section in self.sections:
            document |= section.document()
        document["findings"] = msgspec.to_builtins(self.findings())
        document["notices"] = self.notices()
        return document

    def _headline(self, width: int) -> Line:
        duration, health = self.recording.recorded_ns, self.subject.cpu_health
        figures = f"   {text.duration(duration)}"
        if duration and health.weight > 0:
            figures += f"   {health.weight / duration:.2f} cores"
        name = fit(self._target(), width - cells(figures))
        by_name: dict[str, int] = {}
        for module, weight, _ in health.modules:
            short = module.name.partition(".so")[0]
            by_name[short] = by_name.get(short, 0) + weight
        separator = ": "
        for short, weight in sorted(by_name.items(), key=lambda item: -item[1])[:_MOST_MODULES]:
            share = weight / max(health.weight, 1)
            longer = f"{figures}{separator}{short} {text.percent(share)}"
            if share < 0.01 or cells(name + longer) > width:
                break
            figures, separator = longer, "  "
        return [Span(name, Style.STRONG), Span(figures)]

    def _target(self) -> str:
        busiest = [total.process for total in query.process_totals(self.recording, Selection())]
        processes = busiest or list(self.recording.processes.values())
        if not processes:
            return "no process"
        others = len({process.pid for process in self.recording.processes.values()}) - 1
        name = f"{processes[0].name} {processes[0].pid}"
        return f"{name} and {text.counted(others, 'other')}" if others > 0 else name


def _with_margin(title: str, lines: list[Line]) -> list[Line]:
    if not lines:
        return []
    first, *rest = lines
    margin = Span(" " * _MARGIN)
    return [[], [Span(title.ljust(_MARGIN), Style.HEADING), *first], *([margin, *r] for r in rest)]
