"""The longest single waits of a recording."""

from typing import NamedTuple

from ebpfprof.analysis.waiting.places import Place, places
from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.waits import Waits


class Longest(NamedTuple):
    thread: int
    for_lock: bool
    start_ns: int
    end_ns: int
    ongoing: bool
    place: Place | None

    @property
    def profile(self) -> str:
        return "lock_wait" if self.for_lock else "offcpu"


def longest_wait(recording: Recording, *, for_lock: bool) -> Longest | None:
    """A thread that sleeps to the end is probably idle, so any other wait goes before it.

    One that waits for a lock to the end is probably stuck, and is not put back.
    """
    candidates = []
    for waits in recording.facts(Waits).values():
        process = recording.processes.get(waits.process)
        last = min((process and process.end_ns) or recording.duration_ns, recording.duration_ns)
        for wait in (*waits.ended, *waits.ongoing):
            end = min(wait.start_ns + wait.length_ns(last), last)
            if wait.for_lock == for_lock and 0 <= wait.start_ns < end:
                ongoing = wait.end_ns is None or wait.killed
                candidates.append(Longest(wait.thread, for_lock, wait.start_ns, end, ongoing, None))
    if not candidates:
        return None
    found = max(candidates, key=lambda w: (for_lock or not w.ongoing, w.end_ns - w.start_ns))
    pid, tid = recording.process_of(found.thread).pid, recording.thread(found.thread).tid
    during = Selection(found.profile, (pid,), (str(tid),), found.start_ns, found.end_ns)
    # Events are dated to the millisecond, and may have been merged or rolled up since.
    place = next(iter(places(recording, during)), None)
    length = found.end_ns - found.start_ns
    sure = place and length > 2 * MILLISECOND and length / 2 < place.weight < 2 * length
    return found._replace(place=place if sure else None)
