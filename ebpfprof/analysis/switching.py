"""When each process had which collector on."""

from ebpfprof.common.collectors import default_switches
from ebpfprof.recording.reader import Recording


class Switching:
    def __init__(self, recording: Recording) -> None:
        self.defaults = default_switches(recording.run.settings)
        self._changes = recording.switch_changes()

    def changes(self, process: int, switch: str) -> list[tuple[int, bool]]:
        return self._changes.get((process, switch), [])

    def was_on(self, process: int, switch: str) -> bool:
        """One that starts on and is only ever turned off may never have been live."""
        changes = self.changes(process, switch)
        return any(on for _, on in changes) if changes else self.defaults[switch]

    def time_on(self, process: int, switch: str, start_ns: int, end_ns: int) -> int:
        changes = [(start_ns, self.defaults[switch]), *self.changes(process, switch)]
        times = [min(max(time, start_ns), end_ns) for time, _ in changes] + [end_ns]
        return sum(times[at + 1] - times[at] for at, (_, on) in enumerate(changes) if on)
