"""Where threads sleep, and how long they wait for a CPU. LOCKS shares the helpers."""

from msgspec.structs import replace

from ebpfprof.analysis.waiting.waits import WaitProfiles
from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit, flow, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.recording.waits import GLOBAL_LOCKS

_ROWS = 4
_WORTH_A_ROW = 0.02
_STUCK_NS = SECOND
_SLOW_LOCK_NS = 100 * MILLISECOND
_STARVED = 0.25
"""Run-queue time above this share of the CPU time is a finding."""
_WORTH_A_FINDING_NS = 10**8


class WaitSection(Section):
    title = "WAITS"
    order = 27

    def lines(self, width: int) -> list[Line]:
        waiting = self.results.waiting
        if len(waiting.recorded) < len(waiting.profiles):
            return []
        queued = f"{text.duration(waiting.total_ns['runqueue'])} queued for a CPU"
        if longest := waiting.longest_queued_ns:
            queued += f", at most {text.duration(longest)} at once"
        blocked = f"{text.duration(waiting.total_ns['offcpu'])} blocked"
        heading = flow([blocked, text.counted(waiting.wakeups, "wake-up"), queued], " | ", width)
        return heading + site_lines(waiting, "offcpu", width) + longest_lines(waiting, width)

    def findings(self) -> list[Finding]:
        waiting, ran = self.results.waiting, self.results.cpu.health.weight
        found, queued = longest_findings(waiting), waiting.total_ns.get("runqueue", 0)
        if queued > max(_WORTH_A_FINDING_NS, _STARVED * ran):
            sentence = (
                f"Threads that were ready to run waited {text.duration(queued)} for a CPU, and ran "
                f"for {text.duration(ran)}."
            )
            found.append(Finding(sentence, "runqueue", severity=Severity.WARNING))
        return found


def site_lines(waits: WaitProfiles, profile: str, width: int) -> list[Line]:
    lines, total = [], max(waits.total_ns[profile], 1)
    for site in waits.sites[profile][:_ROWS]:
        if site.weight >= _WORTH_A_ROW * total:
            figures = f"{text.percent(site.weight / total):>5} {text.duration(site.weight):>8}  "
            name = GLOBAL_LOCKS.get(site.caller.function) or site.caller.location
            name = fit(name, width - cells(figures))
            room = width - cells(figures + name)
            call = fit(f" in {site.call}", room) if site.call and room > 12 else ""
            lines.append([Span(figures), Span(name, Style.STRONG), Span(call, Style.FAINT)])
    return lines


def longest_lines(waits: WaitProfiles, width: int) -> list[Line]:
    return [
        line
        for found in longest_findings(waits)
        for line in paragraph(found.text, width, Style.WARNING if found.severity else Style.PLAIN)
    ]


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
    elif waits.for_lock and length >= _SLOW_LOCK_NS:
        severity = Severity.WARNING
    function = site.caller.function if site else None
    finding = Finding(sentence, waits.profiles[0], function, severity=severity, tid=thread.tid)
    return [replace(finding, start_ns=start, end_ns=start + length)]
