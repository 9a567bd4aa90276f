"""Where threads sleep, and how long they wait for a CPU."""

from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, flow
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.output.report.waiting import longest_findings, longest_lines, site_lines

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
