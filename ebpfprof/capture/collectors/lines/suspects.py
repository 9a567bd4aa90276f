"""The holders of one process that seem to grow, each with the types that it gains."""

from collections import Counter
from collections.abc import Iterator

from ebpfprof.capture.collectors.lines.evidence import Suspect
from ebpfprof.capture.collectors.lines.lost import LostSuspect
from ebpfprof.common.snapshots import LOST, Fate, Holder, TypeTotal, main_type
from ebpfprof.common.watchpoints import Inquiry
from ebpfprof.worker.jobs.snapshot import Taken

_MOST_SUSPECTS, _MOST_GUESSES = 12, 8
_MOST_QUIET_SNAPSHOTS = 4
_CLOSE_SECOND = 1.5
"""A type that would be the main one with this many times its gain may yet be the verdict's."""


class Suspects:
    def __init__(self) -> None:
        self._quiet: dict[Suspect, int] = {}
        """The snapshots in a row in which each has not risen."""
        self._asked: list[Suspect] = []
        self._snapshots = 0
        self._baselines: dict[str, Holder] = {}
        """Each suspect's holder before it rose, and the other holders as they last were."""

    def __iter__(self) -> Iterator[Suspect]:
        return iter(self._quiet)

    def inquiries(self, now: int) -> list[Inquiry]:
        active = (each for each in self if self._quiet[each] < _MOST_QUIET_SNAPSHOTS)
        self._asked = [each for each in active if not each.is_resting(now)]
        return [suspect.inquiry(now) for suspect in self._asked]

    def update(self, taken: Taken, rising: list[int]) -> None:
        findings = dict(zip(self._asked, taken.findings, strict=False))
        holders, self._snapshots = taken.snapshot.holders, self._snapshots + 1
        risen = {holders[number].path for number in rising}
        for suspect in self:
            suspect.answered(findings.get(suspect), suspect.path in risen)
            self._quiet[suspect] += 1
        if self._snapshots == 2:
            rising = self._likely_to_rise(holders)
        # An element may be the container that grows, or only one of its large objects.
        outer = {holders[n].parent for n in rising if not holders[n].path.endswith("[]")}
        for holder in (holders[number] for number in rising if number not in outer):
            if holder.fate in (Fate.HELD, Fate.LOST):
                for name in _rising_types(holder, self._baselines.get(holder.path)):
                    self._suspect(holder.path, name)
        paths = {suspect.path for suspect in self}
        kept = {path: own for path, own in self._baselines.items() if path in paths}
        self._baselines = {holder.path: holder for holder in holders} | kept

    def _likely_to_rise(self, holders: list[Holder]) -> list[int]:
        """Asking about them now lets their windows open one snapshot sooner."""
        known = ((n, self._baselines.get(each.path)) for n, each in enumerate(holders))
        gains = Counter({n: holders[n].bytes - before.bytes for n, before in known if before})
        return [number for number, gain in gains.most_common(_MOST_GUESSES) if gain > 0]

    def _suspect(self, path: str, type_name: str) -> None:
        known = next((each for each in self if (each.path, each.type) == (path, type_name)), None)
        if not known and len(self._quiet) >= _MOST_SUSPECTS:
            spare = min(self, key=lambda each: (each.is_promising, -self._quiet[each]))
            if self._quiet[spare] < (_MOST_QUIET_SNAPSHOTS if spare.is_promising else 2):
                return
            del self._quiet[spare]
        new = LostSuspect(type_name) if path == LOST else Suspect(path, type_name)
        self._quiet[known or new] = 0


def _rising_types(holder: Holder, before: Holder | None) -> Iterator[str]:
    sizes = {each.name: each.bytes for each in before.types} if before else {}
    gains = [
        TypeTotal(each.name, each.role, True, 0, each.bytes - sizes.get(each.name, 0))
        for each in holder.types
        if each.managed
    ]
    if first := main_type(gains):
        yield first.name
        first.bytes = round(first.bytes / _CLOSE_SECOND)
        if (second := main_type(gains)) and second is not first:
            yield second.name
