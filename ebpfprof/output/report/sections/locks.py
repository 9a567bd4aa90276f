"""Who waits for locks, who holds them, and who allocates meanwhile."""

from collections.abc import Iterator

from msgspec.structs import replace

from ebpfprof.common import text
from ebpfprof.common.units import MILLISECOND
from ebpfprof.output.report.layout import Line, Span, fit, named_row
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

    def lines(self, width: int) -> Iterator[Line]:
        locks, total = self.results.locks, self.results.locks.total_ns
        if "lock_wait" in total and (total["lock_wait"] or "lock_held" in total):
            yield [Span(f"{text.duration(total['lock_wait'])} waiting")]
            yield from site_lines(locks, "lock_wait", width)
            yield from longest_lines(locks, width)
        if locks.coverage is not None:
            held = f"{text.duration(total['lock_held'])} held"
            if locks.coverage < _STAYED_ARMED:
                held += f", estimated from {text.percent(locks.coverage)} of the time"
            yield [Span(fit(held, width))]
            yield from site_lines(locks, "lock_held", width)
        if under := [row for row in locks.allocations[:_ROWS] if row[1]]:
            heading = f"{text.percent(locks.under_lock_share)} of allocations made under a lock"
            yield [Span(fit(heading, width))]
        for caller, locked, watched in under:
            share = text.percent(locked / watched)
            yield named_row(f"{share:>5} of those at ", caller.location, width)

    def findings(self) -> Iterator[Finding]:
        yield from longest_findings(self.results.locks)
        ran = self.results.cpu.health.weight
        for caller, _, waited in self.results.locks.sites.get("lock_wait", []):
            lock = GLOBAL_LOCKS.get(caller.function)
            if lock and waited > max(_WORTH_A_FINDING_NS, _CONTENDED * ran):
                idle, busy = text.duration(waited), text.duration(ran)
                sentence = f"Threads waited {idle} for {lock}, and ran for {busy}."
                finding = Finding(sentence, "lock_wait", caller.function, module=caller.module)
                yield replace(finding, severity=Severity.WARNING)

    def notices(self) -> Iterator[str]:
        if (coverage := self.results.locks.coverage) is not None and coverage < _STAYED_ARMED:
            yield (
                f"The lock probes were armed for {text.percent(coverage)} of the time. The time "
                "held is an estimate, and too low where they slowed the program; allocations under "
                "a lock count only while they stay armed. --max-overhead off keeps them armed."
            )
