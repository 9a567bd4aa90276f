"""Takes the breakpoints of probes that stay armed out of the children that inherit them."""

import time

from ebpfprof.probes.arming import ARMING_SHARE, Arming
from ebpfprof.probes.attachment import Attachment


class Evictions:
    def __init__(self, arming: Arming, attachment: Attachment, pid: int) -> None:
        self._arming, self._attachment, self._pid = arming, attachment, pid
        self._forks = self._not_before = 0

    def catch_up(self) -> int | None:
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
            self._not_before = time.monotonic_ns() + round(attachment.take_work_ns() / ARMING_SHARE)
        return None
