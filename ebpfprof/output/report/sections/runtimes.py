"""The language runtimes that were found, and what could not be observed in them."""

from typing import Any

from ebpfprof.output.report.section import Section
from ebpfprof.recording.facts import DetectedRuntime


class Runtimes(Section):
    title = "LANG"
    order = 90

    def document(self) -> dict[str, Any]:
        latest = {
            (self.recording.lineage.latest(fact.process), fact.runtime): fact
            for fact in self.recording.facts(DetectedRuntime).values()
        }
        return {
            "runtimes": [
                {
                    "pid": fact.pid,
                    "runtime": fact.runtime,
                    "version": fact.version,
                    "observed": not fact.problems,
                    "reason": " ".join(fact.problems.values()) or None,
                }
                for fact in latest.values()
            ]
        }

    def notices(self) -> list[str]:
        facts = self.recording.facts(DetectedRuntime).values()
        return [problem for fact in facts for problem in fact.problems.values()]


SECTION = Runtimes
