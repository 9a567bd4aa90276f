"""Who waits for locks, who holds them, and who allocates meanwhile."""

from msgspec.structs import replace

from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND
from ebpfprof.output.report.layout import Line, Span, Style, cells, fit
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.output.report.sections.waits import longest_findings, longest_lines, site_lines
from ebpfprof.recording.waits import GLOBAL_LOCKS

_ROWS = 3
_STAYED_ARMED = 0.95
_CONTENDED = 0.1
"""Waiting for a global lock above this share of the CPU time is a finding."""
_WORTH_A_FINDING_NS = 100 * MILLISECOND


class LockSection(Section):
    title = "LOCKS"
    order = 28

    def lines(self, width: int) -> list[Line]:
        locks, total = self.results.locks, self.results.locks.total_ns
        lines: list[Line] = []
        if "lock_wait" in total and (total["lock_wait"] or "lock_held" in total):
            lines.append([Span(f"{text.duration(total['lock_wait'])} waiting")])
            lines += site_lines(locks, "lock_wait", width) + longest_lines(locks, width)
        if locks.coverage is not None:
            held = f"{text.duration(total['lock_held'])} held"
            if locks.coverage < _STAYED_ARMED:
                held += f", estimated from {text.percent(locks.coverage)} of the time"
            lines += [[Span(fit(held, width))], *site_lines(locks, "lock_held", width)]
        if under := [row for row in locks.allocations[:_ROWS] if row[1]]:
            heading = f"{text.percent(locks.under_lock_share)} of allocations made under a lock"
            lines.append([Span(fit(heading, width))])
        for caller, locked, watched in under:
            figures = f"{text.percent(locked / watched):>5} of those at "
            name = fit(caller.location, width - cells(figures))
            lines.append([Span(figures), Span(name, Style.STRONG)])
        return lines

    def findings(self) -> list[Finding]:
        found, ran = longest_findings(self.results.locks), self.results.cpu.health.weight
        for caller, _, waited in self.results.locks.sites.get("lock_wait", []):
            lock = GLOBAL_LOCKS.get(caller.function)
            if lock and waited > max(_WORTH_A_FINDING_NS, _CONTENDED * ran):
                sentence = (
                    f"Threads waited {text.duration(waited)} for {lock}, and ran for "
                    f"{text.duration(ran)}."
                )
                finding = Finding(sentence, "lock_wait", caller.function, module=caller.module)
                found.append(replace(finding, severity=Severity.WARNING))
        return found

    def notices(self) -> list[str]:
        coverage = self.results.locks.coverage
        if coverage is None or coverage >= _STAYED_ARMED:
            return []
        return [
            f"The lock probes were armed for {text.percent(coverage)} of the time. The time "
            "held is an estimate, and too low where they slowed the program; allocations under a "
            "lock count only while they stay armed. --max-overhead off keeps them armed."
        ]
