"""Gives events their threads, and holds each back until its stack has been sent."""

from collections import Counter

import numpy as np

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.images import Image, Images
from ebpfprof.capture.sink import RecordSink
from ebpfprof.common.arrays import U32, Rows
from ebpfprof.common.units import SECOND
from ebpfprof.recording.model import Events, Stacks, Unmeasured, UnwindStatus


class EventQueue:
    """Events are arrays of `struct event`, from the ring or made by a collector."""

    def __init__(self, core: BpfObject, sink: RecordSink, images: Images) -> None:
        self.dtype = core.types.struct("event")
        self.profile_ids = {
            name.removeprefix("PROFILE_").lower(): number
            for name, number in core.types.enum("profile").items()
        }
        self._profile_names = {number: name for name, number in self.profile_ids.items()}
        self._sink, self._images = sink, images
        self._new: list[Rows] = []
        self._held = np.empty(0, self.dtype), np.empty(0, np.uint32)
        self._misled: list[tuple[int, int, int]] = []
        self._changed_key = core.types.enum("stack_key")["STACK_MAPPING_CHANGED"]
        self._losses = core.maps["losses"]
        self._loss_count, self._loss_count_seen = core.maps["loss_count"].view(), 0
        self._losses_seen: dict[tuple[int, int], tuple[int, int]] = {}
        for number in self._profile_names:
            self._losses.put({"profile": number}, {})
        self._nobody = Image(2**31 - 1, 0, "[unknown]", 0)
        self.counts: Counter[str] = Counter()
        self.lost: Counter[str] = Counter()

    def add(self, events: Rows) -> None:
        if len(events):
            self._new.append(events)

    def add_for_threads(self, events: Rows, threads: U32) -> None:
        """For events that must keep their thread ids, even if the threads have long gone."""
        held, owners = self._held
        self._held = np.concatenate([held, events], dtype=self.dtype), np.append(owners, threads)

    def distrust(self, pid: int, start: int, end: int) -> None:
        """Stacks of this time may name code that had been replaced, so they are not shown."""
        self._misled.append((pid, start, end))
        key = np.array([self._changed_key], np.uint64)
        ending = np.array([UnwindStatus.MAPPING_CHANGED], np.uint8)
        self._sink.emit(Stacks(key, ending, np.zeros(1, np.uint32), np.zeros(0, np.uint32)))

    def flush(self, waiting_keys: set[int], now: int) -> None:
        self._add_losses(now)
        events, threads = self._held
        if self._new:
            new, self._new = np.concatenate(self._new, dtype=self.dtype), []
            for pid, start, end in self._misled:
                misled = (new["pid"] == pid) & (new["time"] >= start) & (new["time"] <= end)
                new["stack"][misled & (new["stack"] > max(Unmeasured))] = self._changed_key
            events = np.concatenate([events, new], dtype=self.dtype)
            threads = np.concatenate([threads, self._threads_of(new, now)])
        self._misled = [window for window in self._misled if window[2] > now - 2 * SECOND]

        waiting = np.isin(events["stack"], np.fromiter(waiting_keys, np.uint64))
        self._held = events[waiting], threads[waiting]
        for number in np.unique(events["profile"][~waiting]).tolist():
            own = ~waiting & (events["profile"] == number)
            ready, name = events[own], self._profile_names[number]
            self.counts[name] += int((ready["stack"] > max(Unmeasured)).sum())
            times = np.maximum(ready["time"].astype(np.int64) - self._sink.start, 0)
            self._sink.emit(Events(name, times, threads[own], ready["stack"], ready["weight"]))

    def _threads_of(self, events: Rows, now: int) -> U32:
        tasks = events["pid"].astype(np.uint64) << np.uint64(32) | events["tid"]
        order = np.lexsort((events["time"], tasks))
        distinct, firsts = np.unique(tasks[order], return_index=True)
        times, threads = events["time"][order], np.empty(len(events), np.uint32)
        ends = [*firsts[1:].tolist(), len(events)]
        for task, first, end in zip(distinct.tolist(), firsts.tolist(), ends, strict=True):
            pid, tid = divmod(task, 2**32)
            # One round for each program that the thread ran, the latest first.
            while end > first:
                last = int(times[end - 1])
                image = self._images.at(pid, last, now) if pid else self._nobody
                since = image.start if image.start <= last else 0
                start = first + int(np.searchsorted(times[first:end], np.uint64(since)))
                threads[order[start:end]] = self._sink.thread_id(image, tid)
                end = start
        return threads

    def _add_losses(self, now: int) -> None:
        if self._loss_count[0] == self._loss_count_seen:
            return
        self._loss_count_seen = int(self._loss_count[0])
        for key in self._losses:
            pid, number = key[["pid", "profile"]].item()
            count, weight = self._losses.get(key)[["count", "weight"]].item()
            seen_count, seen_weight = self._losses_seen.get((pid, number), (0, 0))
            if count > seen_count:
                self._losses_seen[pid, number] = count, weight
                self.lost[self._profile_names[number]] += count - seen_count
                owner = pid if self._images.knows(pid) else 0
                lost = np.zeros(1, self.dtype)
                lost["time"], lost["stack"], lost["profile"] = now, Unmeasured.LOST, number
                lost["pid"], lost["tid"], lost["weight"] = owner, owner, weight - seen_weight
                self.add(lost)
            elif pid and not self._images.knows(pid):
                self._losses.delete(key)
                self._losses_seen.pop((pid, number), None)
