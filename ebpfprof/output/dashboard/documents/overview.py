"""What was recorded, how far it can be trusted, and the report's findings."""

from msgspec import UNSET, Struct, UnsetType, field
from msgspec.structs import asdict

from ebpfprof.common.collectors import option_for, switches
from ebpfprof.common.units import SECOND
from ebpfprof.output.dashboard.evidence import State, evidence
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.output.report import Report
from ebpfprof.output.report.section import Finding
from ebpfprof.recording.model import PROFILES, Host, RunSettings
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.runs import TimeSpan
from ebpfprof.recording.selection import Selection


class Range(Struct):
    """In seconds."""

    from_: float = field(name="from")
    to: float


class Extent(Struct):
    """How far the recording had come. A document that cannot stop at `until` includes this."""

    duration_s: float
    finished: bool


class ProfileInfo(Struct):
    name: str
    unit: str
    title: str
    shows: str
    level: bool
    option: str | None
    """The command-line option that records it."""
    collected: bool
    gaps: list[Range]


class Extract(Range):
    """The part of a recording that an HTML export holds."""

    profile: str
    filters: list[str]
    heap_note: str
    """How exact the native heap's figures are."""


class RunSummary(Extent):
    file: str
    command: str
    host: Host
    settings: RunSettings
    started_unix_s: float
    profiles: list[ProfileInfo]
    switches: dict[str, str]
    """The title of each, by its name."""
    has_interpreter: bool
    trust: str
    notices: list[str]
    has_baseline: bool | UnsetType = UNSET
    has_switches: bool | UnsetType = UNSET
    extract: Extract | UnsetType = UNSET


class LinkedFinding(Finding, frozen=True, kw_only=True):
    evidence: State


class Findings(Extent):
    findings: list[LinkedFinding]


def extent(recording: Recording) -> tuple[float, bool]:
    return recording.duration_ns / SECOND, recording.finished


def ranges(spans: list[TimeSpan]) -> list[Range]:
    return [Range(start / SECOND, end / SECOND) for start, end in spans]


def has_interpreter(recording: Recording) -> bool:
    return any(module.kind == "interpreter" for module, _ in recording.modules())


def progress(recording: Recording, selection: Selection, _: Parameters) -> Extent:
    """A live page polls this."""
    return Extent(*extent(recording))


def gaps(recording: Recording, selection: Selection, _: Parameters) -> dict[str, list[Range]]:
    """For each profile, the times when it was not recorded for the selected processes."""
    return {name: _gaps_of(recording, selection, name) for name in recording.run.profiles}


def _gaps_of(recording: Recording, selection: Selection, profile: str) -> list[Range]:
    return ranges(recording.gaps_in(selection._replace(profile=profile)))


def summary(recording: Recording, selection: Selection, _: Parameters) -> RunSummary:
    run, report = recording.run, Report(recording)
    collected = {profile.name: profile for profile in recording.profiles()}
    return RunSummary(
        *extent(recording),
        file=recording.path.name,
        command=run.command,
        host=run.host,
        settings=run.settings,
        started_unix_s=run.started_unix_ns / SECOND,
        profiles=[
            ProfileInfo(*p, option_for(n), n in collected, _gaps_of(recording, selection, n))
            for n, p in (PROFILES | collected).items()
        ],
        switches=switches(),
        has_interpreter=has_interpreter(recording),
        trust=" · ".join(report.trust()),
        notices=report.notices(),
    )


def findings(recording: Recording, selection: Selection, _: Parameters) -> Findings:
    report = Report(recording)
    linked = [
        LinkedFinding(**asdict(finding), evidence=evidence(report.results, finding))
        for finding in report.findings()
    ]
    return Findings(*extent(recording), linked)


def unless_filtered(recording: Recording, selection: Selection) -> list[Parameters]:
    """For a document on the whole recording, which would give away what a filter left out."""
    filters = (selection.pids, selection.threads, selection.start_ns, selection.end_ns is not None)
    return [] if any(filters) else [{}]
