"""Takes the breakpoints of probes that stay armed out of the children that inherit them."""

import time

from ebpfprof.capture.probes.arming import Arming
from ebpfprof.capture.probes.attachment import Attachment


class Evictions:
    def __init__(self, arming: Arming, attachment: Attachment, pid: int) -> None:
        self._arming, self._attachment, self._pid = arming, attachment, pid
        self._forks = self._not_before = 0

    def catch_up(self, spacing_ns: int = 0) -> int | None:
        """Call it whenever the task wakes. Returns the time at which it has more to do."""
        arming, attachment = self._arming, self._attachment
        if not attachment.stays_in_forks:
            return None
        forked = arming.forks[self._pid] != self._forks
        if forked and time.monotonic_ns() < self._not_before:
            return self._not_before
        arming.guard.watch_next_fork(self._pid)
        if forked:
            self._forks = arming.forks[self._pid]
            attachment.evict_from_forks()
            turn = arming.reserve(attachment.take_work_ns())
            self._not_before = max(turn, time.monotonic_ns() + spacing_ns)
        return None
