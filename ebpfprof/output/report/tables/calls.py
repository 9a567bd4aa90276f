"""A row for each function that `--calls` matched, in each thread that called it."""

from ebpfprof.analysis.calls import by_thread
from ebpfprof.output.report.sections.calls import thread_table
from ebpfprof.output.report.table import Table
from ebpfprof.output.report.whole import Report


def build(report: Report) -> Table | None:
    rows = by_thread(report.recording)
    asked = report.recording.run.settings.get("calls")
    return thread_table(report.recording, rows) if rows or asked else None
