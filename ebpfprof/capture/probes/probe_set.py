"""Keeps one process's breakpoints in step with the probes that one collector wants in it."""

import contextlib
import itertools
import time
from collections.abc import Callable, Generator, Iterable

from ebpfprof.capture.probes.arming import Arming, Task
from ebpfprof.capture.probes.attachment import Attachment, Batch, into_batches
from ebpfprof.capture.probes.backends import Backend
from ebpfprof.capture.probes.probe import CannotProbe, Probe, Stay
from ebpfprof.capture.probes.programs import ProbePrograms
from ebpfprof.capture.probes.quiet_probes import QuietProbes
from ebpfprof.capture.probes.remote_pages import RemotePages
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import MILLISECOND

_RETRY_NS = 250 * MILLISECOND
_AFTER_EXIT_NS = 10 * MILLISECOND
_TRY_NS = MILLISECOND // 3
_EXITED = -1
"""Stands for a thread that exited before its breakpoints were set."""
_CANNOT_CYCLE = (
    "staying armed would exceed --max-overhead, and this kernel can only remove probes quickly "
    "through tracefs, which cannot be mounted here or is not used for files on NFS or FUSE"
)


class ProbeSet:
    """Only the arming thread uses it."""

    def __init__(
        self, arming: Arming, programs: ProbePrograms, image: Image, wake: Callable[[], None]
    ) -> None:
        """`wake` is called, on any thread, when something that was awaited has happened."""
        self._arming, self._programs = arming, programs
        self.image = image
        self.attachment = Attachment(arming, programs, image.pid, wake)
        self._quiet, self._remote_pages = QuietProbes(programs), RemotePages(wake)
        self._in_force: tuple[Probe, ...] = ()
        self._wanted: list[Batch] = []

    def prepare(
        self, probes: tuple[Probe, ...], interrupted: Callable[[], bool]
    ) -> Generator[int, None, bool]:
        """Removes the others, and waits until these can be attached. False if interrupted."""
        attachment = self.attachment
        if _EXITED in attachment.anchors:
            # The main thread has not read that exit yet. Until it does, each attempt would fail.
            self.remove_all()
            until = time.monotonic_ns() + _AFTER_EXIT_NS
            while time.monotonic_ns() < until:
                yield until
        if probes is not self._in_force:
            self._programs.describe(probes, self._arming.calibrated.costs)
            self._in_force = probes
        kept, cycled = self._quiet.arrange(probes)
        wanted = self._wanted = [*kept, *cycled]
        attachment.remove(a for a in attachment.present if self._orphaned or a not in wanted)
        missing = [batch for batch in wanted if batch not in attachment.present]
        while not interrupted():
            if attachment.settled and self._remote_pages.ready(missing):
                return True
            yield time.monotonic_ns() + _RETRY_NS
        return False

    def try_singly(self, interrupted: Callable[[], bool]) -> Generator[int, None, bool]:
        """Finds the busy probes before the first window. If True, `prepare` must follow again."""
        untried = self._quiet.take_untried(self._in_force)
        backend = self._backend(tid := self.image.any_thread)
        # It takes two threads, and a kernel whose traps need no mmap lock, to make changes costly.
        if not (untried and backend.attach_type and len(self.image.live_threads) > 1):
            return False
        while not self._arming.single_tries.acquire(blocking=False):
            yield time.monotonic_ns() + _RETRY_NS
            if interrupted():
                return True
        try:
            if not any(map(self._programs.last_hit, untried)):  # as in another worker
                yield from self._try(itertools.takewhile(lambda _: not interrupted(), untried), tid)
        finally:
            self._arming.single_tries.release()
        self._quiet.keep_unhit(untried)
        return True

    def attach(self) -> int:
        """Returns for how long some breakpoints were set and others not yet."""
        backend = self._backend(tid := self.image.any_thread)
        hazard = self._arming.calibrated.return_hazard
        if hazard and any(batch[0].returning for batch in self._wanted):
            raise CannotProbe(hazard)
        missing = self.attachment.prepare(self._wanted, backend)
        start = time.monotonic_ns()
        try:
            self.attachment.add(missing, backend, tid)
        except ProcessLookupError:
            if tid == self.image.pid and len(self.image.live_threads) < 2:
                raise
            # That thread has just exited. The next attempt takes another.
            self.attachment.anchors.add(_EXITED)
        return time.monotonic_ns() - start

    def extend_to(self, probes: tuple[Probe, ...]) -> bool:
        """Adds the new ones while the others stay armed. False if some have to go."""
        if self._orphaned:
            return False
        if probes != self._in_force:
            if not set(probes) >= (known := set(self._in_force)):
                return False
            new = into_batches(probe for probe in probes if probe not in known)
            if self._remote_pages.ready(new):
                self._programs.describe(probes, self._arming.calibrated.costs)
                self._wanted, self._in_force = self._wanted + new, probes
                self.attach()
        return True

    def require_cycling(self) -> None:
        if not self._backend(self.image.any_thread).cycles:
            raise CannotProbe(_CANNOT_CYCLE)

    def remove_cycled(self, *, spare_lingering: bool = False) -> None:
        self.attachment.remove(
            batch
            for batch in self.attachment.present
            if not self._quiet.holds(batch)
            and not (spare_lingering and batch[0].stay is Stay.LINGER)
        )

    def remove_all(self) -> None:
        self.attachment.remove(self.attachment.present)

    def remove_busy_quiet_probes(self, last_hit: int) -> None:
        if self._quiet.evict_busy(self._in_force, last_hit):
            self.remove_cycled()

    def review(self, hits: int) -> None:
        """Call it as each window closes, before its probes are removed."""
        self._quiet.review(self._in_force, hits)

    @property
    def last_cycled_hit(self) -> int:
        """When a probe that is cycled was last hit, in any process."""
        cycled = self._quiet.arrange(self._in_force).cycled
        return max((self._programs.last_hit(p) for batch in cycled for p in batch), default=0)

    def _try(self, probes: Iterable[Probe], tid: int) -> Task:
        with self._arming.priority.lent(), contextlib.suppress(ProcessLookupError):
            for probe in probes:
                backend = self._backend(tid)
                self.attachment.add(self.attachment.prepare([(probe,)], backend), backend, tid)
                yield time.monotonic_ns() + _TRY_NS
                self.attachment.remove([(probe,)])
                yield time.monotonic_ns() + _TRY_NS // 2  # for its closer to come first
        while not self.attachment.settled:
            yield time.monotonic_ns() + _RETRY_NS

    def _backend(self, tid: int) -> Backend:
        remote = any(probe.binary.copy for probe in self._in_force)
        return self._arming.backend(main_thread=tid == self.image.pid, remote=remote)

    @property
    def _orphaned(self) -> bool:
        return not self.attachment.anchors <= self.image.live_threads
