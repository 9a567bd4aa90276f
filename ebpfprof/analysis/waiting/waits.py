"""Where threads slept, how long they queued for a CPU, and the longest single wait."""

from functools import cached_property
from typing import ClassVar, NamedTuple

import msgspec

from ebpfprof.analysis.waiting.sites import WaitSite, wait_sites
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.recording import query
from ebpfprof.recording.labels import Source
from ebpfprof.recording.model import Thread
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.waits import Waits

_MOST_SITES = 20


class Wait(NamedTuple):
    thread: Thread
    start_ns: int
    length_ns: int
    ongoing: bool
    site: WaitSite | None = None


class SiteTime(Source, kw_only=True):
    call: str | None
    total_ns: int


class ProfileTime(msgspec.Struct):
    total_ns: int
    skipped_ns: int
    lost_ns: int
    sites: list[SiteTime]


class LongestWait(Source, kw_only=True):
    """A `Wait` as JSON."""

    call: str | None
    pid: int
    tid: int
    thread: str
    start_s: float
    length_ns: int
    ongoing: bool


class WaitSummary(msgspec.Struct):
    offcpu: ProfileTime | None
    runqueue: ProfileTime | None
    longest: LongestWait | None
    wakeups: int
    runqueue_max_ns: int | None


class WaitProfiles:
    """What the results on sleeping and on locks share."""

    profiles: ClassVar[tuple[str, str]]
    """The first is the one that holds the longest wait."""
    for_lock: ClassVar[bool]

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._facts = recording.facts(Waits).values()
        self.recorded = [name for name in self.profiles if name in recording.run.profiles]

    @cached_property
    def total_ns(self) -> dict[str, int]:
        """The total of each profile that was recorded."""
        return {name: query.total_weight(self._recording, name) for name in self.recorded}

    @cached_property
    def sites(self) -> dict[str, list[WaitSite]]:
        return {name: wait_sites(self._recording, Selection(name)) for name in self.recorded}

    @cached_property
    def longest(self) -> Wait | None:
        """A thread that sleeps to the end is probably idle, so any other wait is preferred.

        A thread that waits for a lock to the end is probably stuck, so its wait counts in full.
        """
        recording, waits = self._recording, []
        for fact in self._facts if self.recorded else ():
            ended = recording.processes[fact.process].end_ns
            last = min(ended or recording.duration_ns, recording.duration_ns)
            for wait in (*fact.ended, *fact.ongoing):
                length = min(wait.length_ns(last), last - wait.start_ns)
                if wait.for_lock == self.for_lock and wait.start_ns >= 0 and length > 0:
                    ongoing = wait.end_ns is None or wait.killed
                    thread = recording.thread(wait.thread)
                    waits.append(Wait(thread, wait.start_ns, length, ongoing))
        if not waits:
            return None
        found = max(waits, key=lambda wait: (self.for_lock or not wait.ongoing, wait.length_ns))
        thread, start, length, *_ = found
        pid = recording.process_of(thread.id).pid
        during = Selection(self.profiles[0], (pid,), (str(thread.tid),), start, start + length)
        # Events are dated to the millisecond, and may have been merged or rolled up since.
        site = next(iter(wait_sites(recording, during)), None)
        sure = site and length > 2 * MILLISECOND and length / 2 < site.weight < 2 * length
        return found._replace(site=site if sure else None)

    def _profile_time(self, profile: str) -> ProfileTime | None:
        if (sites := self.sites.get(profile)) is None:
            return None
        unmeasured = {s.caller.function: s.weight for s in sites if not s.caller.is_code}
        skipped, lost = unmeasured.get("[skipped]", 0), unmeasured.get("[lost]", 0)
        times = [
            SiteTime(*site.caller.source, call=site.call or None, total_ns=site.weight)
            for site in sites[:_MOST_SITES]
        ]
        return ProfileTime(self.total_ns[profile], skipped, lost, times)

    def _longest_wait(self) -> LongestWait | None:
        if (wait := self.longest) is None:
            return None
        return LongestWait(
            *(wait.site.caller.source if wait.site else (None, None, None)),
            call=(wait.site and wait.site.call) or None,
            pid=self._recording.process_of(wait.thread.id).pid,
            tid=wait.thread.tid,
            thread=wait.thread.name,
            start_s=wait.start_ns / SECOND,
            length_ns=wait.length_ns,
            ongoing=wait.ongoing,
        )


class Waiting(WaitProfiles):
    profiles, for_lock = ("offcpu", "runqueue"), False

    @cached_property
    def wakeups(self) -> int:
        return query.total_weight(self._recording, "wakeups")

    @cached_property
    def preemptions(self) -> int:
        return query.total_weight(self._recording, "preemptions")

    @property
    def longest_queued_ns(self) -> int | None:
        return max((ns for f in self._facts for ns in f.longest_queued.values()), default=None)

    def summary(self) -> WaitSummary:
        offcpu, runqueue = map(self._profile_time, self.profiles)
        longest = self._longest_wait()
        return WaitSummary(offcpu, runqueue, longest, self.wakeups, self.longest_queued_ns)
