"""The overhead that a recording caused in its targets."""

from ebpfprof.recording.reader import Recording


def overhead(recording: Recording, collector: str | None = None) -> float | None:
    """By how much their CPU time grew, for one collector or for all. None if that is not known."""
    latest = recording.latest_readings()
    names = [name for name in latest if name.startswith("overhead.")]
    shares = [
        # Recordings without a figure for the whole run have one for each second.
        latest[f"run_{name}"] if f"run_{name}" in latest else recording.readings(name)[1].mean()
        for name in names
        if collector in (None, name.removeprefix("overhead."))
    ]
    return float(sum(shares)) if shares else None
