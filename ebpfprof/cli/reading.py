"""What the commands that read a recording share: opening it, and checking their filters."""

from collections.abc import Iterable
from pathlib import Path

import click

from ebpfprof.common import text
from ebpfprof.common.collectors import flags_of
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import SECOND
from ebpfprof.output.relabel import improve_names
from ebpfprof.recording import query
from ebpfprof.recording.model import PROFILES
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_LISTED = 8


class _Time(click.ParamType):  # type: ignore[type-arg, unused-ignore]  # generic from click 8.5
    name = "seconds"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> int:
        try:
            return round(min(text.parse_duration(value), 1e9) * SECOND)
        except ValueError as error:
            self.fail(f"{error}.", param, ctx)


TIME = _Time()
"""A time from the start of a recording, in nanoseconds."""


def open_named(path: Path) -> Recording:
    """The recording, with the names of debug info that has been installed since."""
    recording = Recording.open(path)
    improve_names(recording)
    return recording


def check_selection(recording: Recording, selection: Selection) -> None:
    """A filter that cannot match is a mistake: say what there is to choose from."""
    _check_profile(recording, selection.profile)
    _check_range(recording, selection)
    processes = recording.processes.values()
    for pid in selection.pids:
        if not any(process.pid == pid for process in processes):
            raise UserError(
                f"{recording.path} has no process {pid}.",
                f"It has {_listing(f'{p.pid} ({p.name})' for p in processes)}.",
            )
    within = Selection(pids=selection.pids)
    threads = [
        t for t in recording.threads.values() if within.admits(recording.process_of(t.id), t)
    ]
    for wanted in selection.threads:
        if not any(wanted in (thread.name, str(thread.tid)) for thread in threads):
            raise UserError(
                f"{recording.path} has no thread {wanted!r}{' there' if selection.pids else ''}.",
                f"It has {_listing(f'{t.tid} ({t.name})' for t in threads)}.",
            )


def explain_if_empty(recording: Recording, selection: Selection) -> str | None:
    """Says so if valid filters select nothing, and when the selected threads did have events."""
    if len(query.totals(recording, selection).weights):
        return None
    notice = f"The output is empty: the {text.printable(selection.profile)} profile has nothing"
    times = query.events(recording, selection._replace(start_ns=None, end_ns=None)).times
    if not len(times):
        return f"{notice}{' for these threads' if selection.pids or selection.threads else ''}."
    first, last = text.duration(times[0]), text.duration(times[-1])
    return f"{notice} at that time. Its events are between {first} and {last}."


def _check_profile(recording: Recording, name: str) -> None:
    recorded = recording.run.profiles
    if name in recorded:
        return
    listing = text.printable(", ".join(recorded)) or "none"
    if name in PROFILES:
        raise UserError(
            f"{recording.path} has no {name} profile.",
            f"It has {listing}. {_how_to_record(name)}".strip(),
        )
    raise UserError(f"There is no profile called {name!r}.", f"{recording.path} has {listing}.")


def _how_to_record(profile: str) -> str:
    flags = flags_of(profile)
    if options := [option for flag in flags for option in flag.enabling_options]:
        return f"{profile} is recorded with {' or '.join(options)}."
    return "".join(f"{profile} is recorded from {f.needs}, without {f.option}." for f in flags)


def _check_range(recording: Recording, selection: Selection) -> None:
    start, end = selection.start_ns or 0, selection.end_ns
    length = text.duration(recording.duration_ns)
    remedy = f"Give times from the start of the recording, which lasts {length}."
    if end is not None and end <= start:
        raise UserError("The time range is empty: its end must be after its start.", remedy)
    if start and start >= recording.duration_ns:
        raise UserError(f"{text.duration(start)} is after the end of {recording.path}.", remedy)


def _listing(items: Iterable[str]) -> str:
    unique = list(dict.fromkeys(items))
    more = len(unique) - _MOST_LISTED
    shown = text.printable(", ".join(unique[:_MOST_LISTED])) or "none"
    return f"{shown} and {more} more" if more > 0 else shown
