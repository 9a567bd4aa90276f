"""When each process had which collector on."""

import msgspec

from ebpfprof.recording.reader import Recording
from ebpfprof.switches import default_switches


class _Changes(msgspec.Struct):
    changes: list[tuple[int, bool]] = []


class Switching:
    def __init__(self, recording: Recording) -> None:
        self.defaults = default_switches(recording.run.settings)
        self._facts = recording.facts("switch")

    def changes(self, process: int, switch: str) -> list[tuple[int, bool]]:
        try:
            return msgspec.convert(self._facts.get(f"{process}.{switch}", {}), _Changes).changes
        except msgspec.ValidationError:
            return []

    def was_on(self, process: int, switch: str) -> bool:
        """One that starts on and is only ever turned off may never have been live."""
        changes = self.changes(process, switch)
        return any(on for _, on in changes) if changes else self.defaults[switch]

    def time_on(self, process: int, switch: str, start_ns: int, end_ns: int) -> int:
        changes = [(start_ns, self.defaults[switch]), *self.changes(process, switch)]
        times = [min(max(time, start_ns), end_ns) for time, _ in changes] + [end_ns]
        return sum(times[at + 1] - times[at] for at, (_, on) in enumerate(changes) if on)
