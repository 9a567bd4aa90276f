"""What, besides the budget, keeps one collector's probes out of one process."""

import time
from collections.abc import Callable, Iterable

from ebpfprof.capture.probes.arming import Arming
from ebpfprof.capture.probes.probe import Pacing, PauseReason, Probe
from ebpfprof.capture.probes.sizing import SHORTEST_NS
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.quota import Quota
from ebpfprof.common.units import MILLISECOND

CLOSING_NS = MILLISECOND
"""The time that the closing threads may need to start removing a window's breakpoints."""
NEVER = 2**63


class ArmingLimits:
    """Only the arming thread uses it."""

    def __init__(
        self, arming: Arming, pacing: Pacing, pid: int, report: Callable[[PauseReason], None]
    ) -> None:
        self._arming, self._pacing, self._report = arming, pacing, report
        self._quota = Quota(pid) if pacing.budgeted and not pacing.sparse else None
        self._reported: set[PauseReason] = set()
        self.close_by = NEVER
        """The deadline for closing a window, after which the profiler may be out of CPU quota."""

    @property
    def suspended(self) -> bool:
        """Probes without a budget stay, since what they count must have no gap."""
        return self._arming.suspended and self._pacing.budgeted

    def forbid(self, image: Image, probes: Iterable[Probe]) -> bool:
        """Whether every breakpoint has to go."""
        if traced := self._arming.tracers.is_traced(image):
            self._report_once(PauseReason.TRACED)
        return traced or self.suspended or self._arming.tracers.forbid(probes)

    def review_quota(self) -> bool:
        """Sets `close_by`. Returns whether that leaves time for a window."""
        if (headroom := self._quota.headroom_ns() if self._quota else None) is None:
            self.close_by = NEVER
            return True
        self._report_once(PauseReason.QUOTA)
        self.close_by = time.monotonic_ns() + headroom - CLOSING_NS
        return headroom >= CLOSING_NS + self._pacing.linger_ns + SHORTEST_NS

    def _report_once(self, reason: PauseReason) -> None:
        if reason not in self._reported:
            self._reported.add(reason)
            self._report(reason)
