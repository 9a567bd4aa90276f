"""Profiles in the shape of Go's, which is what the scrapers of `/debug/pprof` expect."""

from collections.abc import Iterable, Mapping

from ebpfprof.output.formats.pprof import Encoder, ProfileHeader
from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server import pyroscope, wall_clock

_DELAY = ("delay", "nanoseconds"), ("contentions", "count")
SCRAPED_TYPES = {
    "cpu": (("cpu", "nanoseconds"), ("cpu", "nanoseconds")),
    "inuse_space": (("inuse_space", "bytes"), ("space", "bytes")),
    "alloc_space": (("alloc_space", "bytes"), ("space", "bytes")),
    "offcpu": _DELAY,
    "lock_wait": _DELAY,
}
"""The types of samples and period. Alloy takes differences only of a type that Go has."""

_PYROSCOPE_AGENTS = ("Alloy", "GrafanaAgent")
"""Prefixes of the User-Agent header."""


class Scrapes:
    def __init__(self) -> None:
        self._first_labels: dict[int, Mapping[str, str]] = {}
        self._run_start_ns = 0

    def encode(
        self, run: Recording, selection: Selection, user_agent: str, snapshot: bool
    ) -> Iterable[bytes]:
        """A `snapshot` is a level, or the sum of the run so far."""
        if not user_agent.startswith(_PYROSCOPE_AGENTS):
            encoder = Encoder(run, selection, _header(run, selection, snapshot))
            return encoder.parts(query.totals(run, selection))
        if snapshot and not selection.kind.level:
            return self._for_differences(run, selection)
        encode = pyroscope.encoder(run, selection, _header(run, selection, snapshot))
        rows = pyroscope.by_series(run, query.totals(run, selection))
        return [pyroscope.encode_within(pyroscope.Limits(), encode, rows)]

    def _for_differences(self, run: Recording, selection: Selection) -> Iterable[bytes]:
        """Alloy keys a sample by its labels and addresses, and counts it again if they change."""
        if self._run_start_ns != run.resumed.time_ns:
            self._run_start_ns, self._first_labels = run.resumed.time_ns, {}
        if not run.finished:
            # An interpreter's frames fold away once the names of the managed ones have come.
            selection = selection._replace(end_ns=max(run.duration_ns - pyroscope.SETTLE_NS, 0))
        header = _header(run, selection, snapshot=True)
        rows = pyroscope.by_series(run, query.totals(run, selection), self._labels)
        return Encoder(run, selection, header, self._labels, unique_addresses=True).parts(rows)

    def _labels(self, run: Recording, thread: int) -> Mapping[str, str]:
        process = run.thread(thread).process
        return self._first_labels.setdefault(process, pyroscope.series_labels(run, thread))


def _header(run: Recording, selection: Selection, snapshot: bool) -> ProfileHeader:
    sample_type, period_type = SCRAPED_TYPES[selection.profile]
    header = ProfileHeader.of(run, selection, snapshot=snapshot)
    if not run.finished:
        header = wall_clock.corrected(header)
    return header._replace(sample_type=sample_type, period_type=period_type)
