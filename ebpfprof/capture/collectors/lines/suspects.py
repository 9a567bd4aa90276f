"""The holders of one process that seem to grow."""

from collections.abc import Iterator

from ebpfprof.capture.collectors.lines.evidence import Suspect
from ebpfprof.common.snapshots import Fate, Holder, TypeTotal, main_type
from ebpfprof.common.watchpoints import Inquiry
from ebpfprof.worker.jobs.snapshot import Taken

_MOST_SUSPECTS = 8
_MOST_QUIET_SNAPSHOTS = 4


class Suspects:
    def __init__(self) -> None:
        self._by_path: dict[str, Suspect] = {}
        self._asked: list[Suspect] = []
        self._quiet: dict[str, int] = {}
        """By path: the snapshots in a row in which a suspect has not risen."""
        self._baselines: dict[str, Holder] = {}
        """Each suspect before it rose, and the other holders as they last were."""

    def __iter__(self) -> Iterator[Suspect]:
        return iter(self._by_path.values())

    def inquiries(self, now: int) -> list[Inquiry]:
        self._asked = [each for each in self if self._quiet[each.path] < _MOST_QUIET_SNAPSHOTS]
        return [suspect.inquiry(now) for suspect in self._asked]

    def update(self, taken: Taken, rising: list[int]) -> None:
        findings, holders = (
            dict(zip(self._asked, taken.findings, strict=False)),
            taken.snapshot.holders,
        )
        for suspect in self:
            suspect.answered(findings.get(suspect))
            self._quiet[suspect.path] += 1
        # An element may be the container that grows, or only one of its large objects.
        outer = {holders[n].parent for n in rising if not holders[n].path.endswith("[]")}
        for holder in (holders[number] for number in rising if number not in outer):
            if holder.fate == Fate.HELD:
                self._suspect(holder)
        kept = {path: own for path, own in self._baselines.items() if path in self._by_path}
        self._baselines = {holder.path: holder for holder in holders} | kept

    def _suspect(self, holder: Holder) -> None:
        path, known = holder.path, self._by_path.get(holder.path)
        if not (kind := _rising_type(holder, self._baselines.get(path))):
            return
        if not known and len(self._by_path) >= _MOST_SUSPECTS:
            quietest = max(self._quiet, key=self._quiet.__getitem__)
            if self._quiet[quietest] < _MOST_QUIET_SNAPSHOTS:
                return
            del self._by_path[quietest], self._quiet[quietest]
        if not known or (known.type != kind.name and not known.proven_births):
            self._by_path[path] = Suspect(path, kind.name)
        self._quiet[path] = 0


def _rising_type(holder: Holder, before: Holder | None) -> TypeTotal | None:
    sizes = {each.name: each.bytes for each in before.types} if before else {}
    return main_type(
        TypeTotal(t.name, t.role, t.managed, 0, t.bytes - sizes.get(t.name, 0))
        for t in holder.types
        if t.managed
    )
