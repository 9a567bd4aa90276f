"""How the targets ended. A kill for memory comes before all else."""

import contextlib
import signal
from collections import defaultdict
from collections.abc import Iterator

from ebpfprof.analysis.exits import LAST_NS, Exit, LastGrowth
from ebpfprof.common import text
from ebpfprof.common.units import SECOND
from ebpfprof.output.report.layout import Line, Style, paragraph
from ebpfprof.output.report.section import Finding, Section, Severity
from ebpfprof.recording.labels import Label, Source

_MOST_VICTIMS = 3
_MOST_ROWS = 5
_CALLERS = 3
_MEASURES = {
    "page_faults": "the page faults",
    "alloc_space": "the bytes allocated",
    "managed_space": "the managed bytes allocated",
    "cpu": "the time spent on page faults",
}


class ExitSection(Section):
    title = "EXIT"

    @property
    def _victims(self) -> list[Exit]:
        """The latest comes first."""
        return [each for each in self.results.exits[::-1] if each.oom_killed][:_MOST_VICTIMS]

    def lines(self, width: int) -> Iterator[Line]:
        for victim in (victims := self._victims):
            yield from paragraph(_killed(victim), width, Style.WARNING)
            yield from paragraph(_grew(victim.grew_last), width, Style.STRONG)
        alike = defaultdict(list)
        for each in sorted(
            self.results.exits, key=lambda e: (not e.oom_killed, not e.signal, not e.status)
        ):
            # On a whole host, processes end all the time.
            if each not in victims and (each.signal or self.recording.run.command != "system"):
                alike[_how(each)].append(each)
        for how, ended in list(alike.items())[:_MOST_ROWS]:
            last = ended[-1]
            others = f" and {text.counted(len(ended) - 1, 'other')}" if len(ended) > 1 else ""
            when = "" if others else f" after {text.duration(last.time_s * SECOND)}"
            how = how.replace("was", "were") if others else how
            yield from paragraph(f"{last.name} {last.pid}{others} {how}{when}.", width)
        if rest := sum(map(len, list(alike.values())[_MOST_ROWS:])):
            yield from paragraph(f"{rest:,} more ended in other ways: see --json.", width)

    def findings(self) -> Iterator[Finding]:
        for victim in self._victims:
            growth, end = victim.grew_last, round(victim.time_s * SECOND)
            yield Finding(
                f"{victim.name} {victim.pid} {_how(victim)}. {_grew(growth)}",
                growth.profile if growth else "cpu",
                *((growth.function, growth.file, growth.line) if growth else (None, None, None)),
                start_ns=max(end - LAST_NS, 0),
                end_ns=end,
                severity=Severity.PROBLEM,
                pid=victim.pid,
            )


def _how(ended: Exit) -> str:
    if ended.oom_killed:
        return "was killed for memory"
    if ended.signal is None:
        return f"exited with {ended.status}"
    with contextlib.suppress(ValueError):
        return f"was killed by {signal.Signals(ended.signal).name}"
    return f"was killed by signal {ended.signal}"


def _killed(victim: Exit) -> str:
    peak = f", at a peak RSS of {text.size(victim.peak_rss_bytes)}" if victim.peak_rss_bytes else ""
    return (
        f"{victim.name} {victim.pid} {_how(victim)} by the kernel's OOM killer "
        f"after {text.duration(victim.time_s * SECOND)}{peak}."
    )


def _grew(growth: LastGrowth | None) -> str:
    last = f"its last {LAST_NS // SECOND} s"
    if growth is None:
        return f"No growth was seen in {last}. Another process may have taken the memory."
    stack = " <- ".join(map(_location, [growth, *growth.callers[:_CALLERS]]))
    share = f"{text.percent(growth.share)} of {_MEASURES[growth.profile]}"
    return f"What grew last: {stack}, with {share} in {last}."


def _location(source: Source) -> str:
    return text.shorten(
        Label(source.function or "", file=source.file, line=source.line).location, 80
    )
