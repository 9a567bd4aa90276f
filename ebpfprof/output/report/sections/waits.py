"""Where threads sleep, and how long they wait for a CPU."""

from typing import Any

from ebpfprof.common import text
from ebpfprof.output.report.layout import Line, flow
from ebpfprof.output.report.section import Finding, Severity
from ebpfprof.output.report.waiting import WaitingSection
from ebpfprof.recording import query
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.waits import Waits

_STARVED = 0.25
"""Of the CPU time."""
_WORTH_A_FINDING_NS = 10**8


class WaitSection(WaitingSection):
    title = "WAITS"
    order = 27
    profiles = ("offcpu", "runqueue")
    for_lock = False

    def lines(self, width: int) -> list[Line]:
        if len(self.places) < len(self.profiles):
            return []
        queued = f"{text.duration(self.total('runqueue'))} queued for a CPU"
        if longest := self._longest_queued():
            queued += f", at most {text.duration(longest)} at once"
        blocked = f"{text.duration(self.total('offcpu'))} blocked"
        heading = [blocked, text.counted(self._wakeups(), "wake-up"), queued]
        return (
            flow(heading, " | ", width)
            + self.place_lines("offcpu", width)
            + self.longest_lines(width)
        )

    def document(self) -> dict[str, Any]:
        if not self.places:
            return {"waiting": None}
        more = {"wakeups": self._wakeups(), "runqueue_max_ns": self._longest_queued()}
        return {"waiting": self.profile_documents() | more}

    def findings(self) -> list[Finding]:
        found, queued = super().findings(), self.total("runqueue")
        if queued > _WORTH_A_FINDING_NS and queued > _STARVED * self.subject.cpu_health.weight:
            sentence = (
                f"Threads that were ready to run waited {text.duration(queued)} for a CPU, and ran "
                f"for {text.duration(self.subject.cpu_health.weight)}."
            )
            found.append(Finding(sentence, "runqueue", severity=Severity.WARNING))
        return found

    def _wakeups(self) -> int:
        return int(query.totals(self.recording, Selection("wakeups")).weights.sum())

    def _longest_queued(self) -> int | None:
        waits = self.recording.facts(Waits).values()
        return max((ns for of in waits for ns in of.longest_queued.values()), default=None)


SECTION = WaitSection
