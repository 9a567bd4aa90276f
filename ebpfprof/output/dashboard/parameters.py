"""Parses and validates the query string of a request."""

from collections.abc import Mapping

from ebpfprof.common.errors import UserError
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import PROFILES
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

Parameters = Mapping[str, str]

_LARGEST = 1e9


def number(parameters: Parameters, name: str, largest: float = _LARGEST) -> float | None:
    text = parameters.get(name)
    if not text:
        return None
    try:
        value = float(text)
    except ValueError:
        raise UserError(f"{name}={text!r} is not a number.", "Give one such as 2.5.") from None
    if not 0 <= value <= largest:
        raise UserError(f"{name}={text!r} is out of range.", "Give a number that is not negative.")
    return value


def nanoseconds(parameters: Parameters, name: str) -> int | None:
    """Reads a parameter that is given in seconds."""
    seconds = number(parameters, name)
    return None if seconds is None else round(seconds * SECOND)


def selection_of(recording: Recording, parameters: Parameters) -> Selection:
    """Reads `profile`, `pid`, `thread`, `from`, `to`, `until`, `lines` and `interpreter`."""
    profile = parameters.get("profile") or "cpu"
    if profile not in PROFILES and profile not in recording.run.profiles:
        raise UserError(f"There is no profile {profile!r}.", f"Use one of: {', '.join(PROFILES)}.")
    start, end = nanoseconds(parameters, "from"), nanoseconds(parameters, "to")
    if start is not None and end is not None and end < start:
        raise UserError("The range ends before it starts.", "Swap `from` and `to`.")
    # If `Recording.as_of` has forgotten a live page's moment, its events can still be cut off.
    until = nanoseconds(parameters, "until")
    if until is not None and until < recording.duration_ns:
        start, end = start and min(start, until), until if end is None else min(end, until)
    pid, thread = number(parameters, "pid"), parameters.get("thread")
    return Selection(
        profile,
        pids=() if pid is None else (int(pid),),
        threads=(thread,) if thread else (),
        start_ns=start,
        end_ns=end,
        lines=parameters.get("lines") == "1",
        interpreter_frames=parameters.get("interpreter") == "1",
    )
