"""Each process's longest waits, which the sums of a profile cannot show."""

import numpy as np

from ebpfprof.capture.collectors.off_cpu.scheduler import WaitKind, Watch
from ebpfprof.capture.context import Context
from ebpfprof.capture.process.images import Image
from ebpfprof.common.arrays import Rows
from ebpfprof.recording.model import FactRecord
from ebpfprof.recording.waits import LongWait, Waits

_MOST_THREADS = 512
_SHORTEST_NS = 10**6


class LongestWaits:
    def __init__(self, context: Context) -> None:
        self._sink, self._images = context.sink, context.images
        self._waits: dict[Image, Waits] = {}
        self._recorded: dict[Image, FactRecord] = {}

    def add(self, records: Rows, now: int) -> None:
        """`records` are all that came up to a sweep."""
        for waits in self._waits.values():
            waits.ongoing = []
        off_cpu = records["watch"] == Watch.ALL
        for record in records[off_cpu & (records["longest_queued"] > 0)]:
            waits, thread = self._of(record, now)
            longest = waits.longest_queued
            longest[thread] = max(longest.get(thread, 0), int(record["longest_queued"]))
            if len(longest) > _MOST_THREADS:
                del longest[min(longest, key=longest.__getitem__)]
        locked, lengths = records["parts"]["locked"] > 0, records["end"] - records["began"]
        asleep = off_cpu & (records["parts"]["blocked"] > 0) & ~locked & (records["for_exit"] == 0)
        # An interpreter's threads wake every few milliseconds while they wait for its lock.
        locked &= records["for_global_lock"] == 0
        for kind in (WaitKind.ENDED, WaitKind.KILLED, WaitKind.ONGOING):
            for which in (locked, asleep):
                rows = records[which & (records["kind"] == kind) & (lengths > _SHORTEST_NS)]
                for record in _longest_of_each_process(rows):
                    self._note(record, now)
        self._publish()

    def _of(self, record: np.void, now: int) -> tuple[Waits, int]:
        image = self._images.at(int(record["pid"]), int(record["end"]), now)
        thread = self._sink.thread_id(image, int(record["tid"]))
        return self._waits.setdefault(image, Waits(image.id)), thread

    def _note(self, record: np.void, now: int) -> None:
        waits, thread = self._of(record, now)
        start, end = (self._sink.since_start(int(record[name])) for name in ("began", "end"))
        for_lock, killed = bool(record["parts"]["locked"]), bool(record["kind"] == WaitKind.KILLED)
        if record["kind"] == WaitKind.ONGOING:
            waits.ongoing.append(LongWait(thread, for_lock, start))
            return
        alike = [w for w in waits.ended if (w.for_lock, w.killed) == (for_lock, killed)]
        if all(end - start > wait.length_ns(end) for wait in alike):
            waits.ended = [wait for wait in waits.ended if wait not in alike]
            waits.ended.append(LongWait(thread, for_lock, start, end, killed))

    def _publish(self) -> None:
        for image, waits in list(self._waits.items()):
            if (record := waits.record(image.id)) != self._recorded.get(image):
                self._recorded[image] = record
                self._sink.emit(record)
            elif image.end is not None:
                del self._waits[image], self._recorded[image]


def _longest_of_each_process(records: Rows) -> Rows:
    records = records[(records["end"] - records["began"]).argsort()[::-1]]
    longest: Rows = records[np.unique(records["pid"], return_index=True)[1]]
    return longest
