"""The Python side of bpf/probes/guard.bpf.c and bpf/include/alerts.h."""

import os
from collections.abc import Callable

from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.kernel.ring import Ring

_TRACEPOINTS = {
    "on_signal_sent": "signal_generate",
    "on_signal_delivered": "signal_deliver",
}


class SignalGuard:
    def __init__(
        self, bpf: Bpf, traced: Callable[[int], None], forked: Callable[[int], None]
    ) -> None:
        """`read` calls the two with PIDs."""
        loaded = bpf.load("guard", {"own_pid": os.getpid()})
        kinds = loaded.types.enum("alert_kind")
        self._handlers = {kinds["ALERT_TRACED"]: traced, kinds["ALERT_FORKED"]: forked}
        self._ring, self._alert = Ring(loaded.maps["alerts"]), loaded.types.struct("alert")
        self._watched_forks = loaded.maps["watched_forks"]
        self._stop = loaded.maps["stop_control"].view()[0]
        self._links = [
            loaded.programs[program].attach_to_tracepoint(tracepoint)
            for program, tracepoint in _TRACEPOINTS.items()
        ]
        self.fd = self._ring.fd

    def read(self) -> None:
        for pid, kind in set(self._ring.read_array(self._alert).tolist()):
            self._handlers[kind](pid)

    def watch_next_fork(self, pid: int) -> None:
        self._watched_forks.put(pid, 1)

    def ignore_forks(self, pid: int) -> None:
        self._watched_forks.delete(pid)

    def defer_stops(self, on: bool) -> None:
        """While it is on, the kernel continues this process at once after a SIGSTOP."""
        self._stop["put_off"] = on

    def take_deferred_stop(self) -> bool:
        """Whether a SIGSTOP has been put off since the last call."""
        pending, self._stop["pending"] = bool(self._stop["pending"]), False
        return pending

    @property
    def continued_by_another(self) -> bool:
        """Since the last SIGSTOP that was put off."""
        return bool(self._stop["continues"] > 1)

    def close(self) -> None:
        while self._links:
            os.close(self._links.pop())
