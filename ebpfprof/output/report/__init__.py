"""The report of a recording: text for a terminal, JSON, and findings in plain words."""

from typing import TextIO

import msgspec

from ebpfprof.analysis.exits import RssChange, rss_change
from ebpfprof.analysis.heap.leaks import verdicts
from ebpfprof.analysis.heap.rules import Verdict
from ebpfprof.analysis.results import Results
from ebpfprof.common import text
from ebpfprof.output.report import layout
from ebpfprof.output.report.document import report_document
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, flow, paragraph
from ebpfprof.output.report.section import Finding, Section
from ebpfprof.output.report.sections import SECTIONS
from ebpfprof.output.report.sections.exits import ExitSection
from ebpfprof.recording.facts import DetectedRuntime, Notice
from ebpfprof.recording.reader import Recording

_MOST_MODULES = 4
_LEAST_NAME_CELLS = 12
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
        self.results = Results(recording)
        self.sections = [section(self.results) for section in SECTIONS]

    def show(self, stream: TextIO) -> None:
        layout.show(self.lines(layout.width_of(stream)), stream)

    def lines(self, width: int) -> list[Line]:
        lines = self.header(width)
        # The section that the command is named after comes early, as for `ebpfprof leaks`.
        asked = self.recording.run.command.upper()
        for section in sorted(self.sections, key=lambda s: (not self._leads(s), s.title != asked)):
            lines += layout.with_margin(section.title, list(section.lines(width - layout.MARGIN)))
        notices = self.notices()
        if not self.recording.finished:
            notices.insert(0, _UNFINISHED.format(text.duration(self.recording.duration_ns)))
        for index, notice in enumerate(notices):
            note = layout.with_margin(
                "NOTE", paragraph(notice, width - layout.MARGIN, Style.WARNING)
            )
            lines += note[1:] if index else note
        return lines

    def header(self, width: int) -> list[Line]:
        """Who was profiled, and how far any figure below can be trusted."""
        return [self._headline(width), *flow(self.trust(), " | ", width)]

    def trust(self) -> list[str]:
        phrases = [phrase for section in self.sections for phrase in section.trust()]
        if (paid := self.results.overhead) is not None:
            phrases.append(f"overhead {text.percent(paid)}")
        # A gap that starts at 0 is old data that retention deleted, not downtime.
        if down := sum(end - start for start, end in self.recording.gaps() if start):
            phrases.append(f"not recording for {text.duration(down)}")
        return phrases

    def notices(self) -> list[str]:
        sentences = [notice.text for notice in self.recording.facts(Notice).values()]
        sentences += map(_DAMAGED.format, self.recording.damaged_facts())
        sentences += [notice for section in self.sections for notice in section.notices()]
        for runtime in self.recording.facts(DetectedRuntime).values():
            sentences += runtime.problems.values()
        return [notice for notice in dict.fromkeys(sentences) if notice]

    def findings(self) -> list[Finding]:
        """The most severe finding comes first."""
        sections = sorted(self.sections, key=lambda section: not self._leads(section))
        found = [finding for section in sections for finding in section.findings()]
        return sorted(found, key=lambda finding: -finding.severity)

    def document(self) -> dict[str, object]:
        """`report --json`, as plain lists and dicts."""
        general = report_document(self.results, self.findings(), self.notices())
        parts = [general, *filter(None, (section.json_keys() for section in self.sections))]
        return {key: value for part in msgspec.to_builtins(parts) for key, value in part.items()}

    def is_growing(self) -> bool:
        """Whether the JSON has a verdict of `growing`."""
        return any(leak.verdict == Verdict.GROWING for leak in verdicts(self.results.leaks))

    def _leads(self, section: Section) -> bool:
        """A kill for memory comes before all else."""
        return isinstance(section, ExitSection) and any(e.oom_killed for e in self.results.exits)

    def _headline(self, width: int) -> Line:
        cpu = self.results.cpu
        figures = f"   {text.duration(self.recording.recorded_ns)}"
        if cpu.cores:
            figures += f"   {cpu.cores:.2f} cores"
        change = rss_change(self.recording)
        rss = f"   RSS {_sizes(change)}" if change else ""
        if cells(figures + rss) > width - _LEAST_NAME_CELLS:
            rss = ""
        name = fit(self._target(), width - cells(figures + rss))
        separator = ": "
        for short, weight in cpu.by_library.most_common(_MOST_MODULES):
            share = cpu.share(weight)
            longer = f"{figures}{separator}{short} {text.percent(share)}"
            if share < 0.01 or cells(name + longer + rss) > width:
                break
            figures, separator = longer, "  "
        return [Span(name, Style.STRONG), Span(figures + rss)]

    def _target(self) -> str:
        processes = self.results.cpu.processes
        if not processes:
            return "no process"
        others = len({process.pid for process in self.recording.processes.values()}) - 1
        name = f"{processes[0].name} {processes[0].pid}"
        return f"{name} and {text.counted(others, 'other')}" if others > 0 else name


def _sizes(change: RssChange) -> str:
    """Such as `310 -> 362 MB`, `900 KB -> 2.00 MB` or `310 MB`."""
    first, last = map(text.size, change)
    if first == last:
        return last
    return f"{first.removesuffix(last[last.index(' ') :])} -> {last}"
