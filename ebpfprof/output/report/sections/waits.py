"""Where threads sleep, and how long they wait for a CPU. LOCKS shares the helpers."""

from collections.abc import Iterator

from msgspec.structs import replace

from ebpfprof.analysis.waiting.waits import WaitProfiles
from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.report.layout import Line, Style, flow, named_row, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.recording.waits import GLOBAL_LOCKS

_ROWS = 4
_WORTH_A_ROW = 0.02
_STUCK_NS = SECOND
_LONG_NS = 100 * MILLISECOND
_STARVED = 0.25
"""Run-queue time above this share of the CPU time is a finding."""


class WaitSection(Section):
    title = "WAITS"

    def lines(self, width: int) -> list[Line]:
        waiting = self.results.waiting
        if len(waiting.recorded) < len(waiting.profiles):
            return []
        queued = f"{text.duration(waiting.total_ns['runqueue'])} queued for a CPU"
        if longest := waiting.longest_queued_ns:
            queued += f", at most {text.duration(longest)} at once"
        blocked = f"{text.duration(waiting.total_ns['offcpu'])} blocked"
        heading = flow([blocked, text.counted(waiting.wakeups, "wake-up"), queued], " | ", width)
        return [*heading, *site_lines(waiting, "offcpu", width), *longest_lines(waiting, width)]

    def findings(self) -> Iterator[Finding]:
        waiting, ran = self.results.waiting, self.results.cpu.health.weight
        yield from longest_findings(waiting)
        if (queued := waiting.total_ns.get("runqueue", 0)) > max(_LONG_NS, _STARVED * ran):
            idle, busy = text.duration(queued), text.duration(ran)
            sentence = f"Threads that were ready to run waited {idle} for a CPU, and ran for {busy}"
            yield Finding(f"{sentence}.", "runqueue", severity=Severity.WARNING)


def site_lines(waits: WaitProfiles, profile: str, width: int) -> Iterator[Line]:
    for caller, call, weight in waits.sites[profile][:_ROWS]:
        if (share := weight / max(waits.total_ns[profile], 1)) >= _WORTH_A_ROW:
            figures = f"{text.percent(share):>5} {text.duration(weight):>8}  "
            name = GLOBAL_LOCKS.get(caller.function) or caller.location
            yield named_row(figures, name, width, call and f" in {call}")


def longest_lines(waits: WaitProfiles, width: int) -> Iterator[Line]:
    for found in longest_findings(waits):
        yield from paragraph(found.text, width, Style.WARNING if found.severity else Style.PLAIN)


def longest_findings(waits: WaitProfiles) -> list[Finding]:
    if waits.longest is None:
        return []
    thread, start, length, ongoing, site = waits.longest
    site = site if site and site.caller.is_code else None
    where = f" at {text.shorten(site.caller.location, 80)}" if site else ""
    if site and site.call and not waits.for_lock:
        where += f" ({text.shorten(site.call, 40)})"
    sentence = (
        f"The longest wait{' for a lock' if waits.for_lock else ''} was "
        f"{'at least ' if ongoing else ''}{text.duration(length)}{where}, "
        f"in thread {thread.name} {thread.tid}."
    )
    severity = Severity.INFO
    if waits.for_lock and ongoing and length >= _STUCK_NS:
        sentence, severity = f"{sentence} It had not ended: a deadlock?", Severity.PROBLEM
    elif waits.for_lock and length >= _LONG_NS:
        severity = Severity.WARNING
    function = site.caller.function if site else None
    finding = Finding(sentence, waits.profiles[0], function, severity=severity, tid=thread.tid)
    return [replace(finding, start_ns=start, end_ns=start + length)]
