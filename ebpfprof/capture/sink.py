"""Sends the root process's records to the recording, and keeps the recording's clock."""

import itertools
import os
import time
import traceback
from collections.abc import Callable

from ebpfprof.capture.process.images import Image
from ebpfprof.common.text import counted
from ebpfprof.recording.facts import Notice
from ebpfprof.recording.model import Process, Record, Resume, Run, Thread

_LISTED = 3


class RecordSink:
    """Announces each process and thread to the recording when something first refers to it."""

    def __init__(self, send: Callable[[Record], None]) -> None:
        self._send = send
        self.start = time.monotonic_ns()
        """The monotonic time at which the recording's clock shows 0."""
        self._run: Run | None = None
        self._before_run: list[Record] = []
        self._processes: dict[Image, Process] = {}
        self._threads: dict[Image, dict[int, Thread]] = {}
        self._listed_files: dict[str, dict[str, None]] = {}
        self._thread_ids = itertools.count(1)

    def begin(self, run: Run, resume: Resume) -> None:
        """Starts the recording's clock. Records wait until now, because `run` must come first."""
        self._run, self.start = run, time.monotonic_ns() - resume.time_ns
        if resume.last_thread:
            self._thread_ids = itertools.count(resume.last_thread + 1)
        for record in (run, *self._before_run):
            self._send(record)
        self._before_run.clear()

    def emit(self, record: Record) -> None:
        if self._run:
            self._send(record)
        else:
            self._before_run.append(record)

    def add_profiles(self, profiles: list[str]) -> None:
        """For a collector that is switched on during the run."""
        if self._run and not set(profiles) <= set(self._run.profiles):
            self._run.profiles.extend(profiles)
            self._send(self._run)

    def since_start(self, monotonic_ns: int) -> int:
        return max(0, monotonic_ns - self.start)

    def notice(self, key: str, text: str) -> None:
        """Tells the user something, in the report and on the dashboard."""
        self.emit(Notice(text).record(key))

    def notice_failure(self, name: str, what: str, error: Exception) -> None:
        """For a fault of ours in one part, which the run outlives."""
        if os.environ.get("EBPFPROF_DEBUG"):
            traceback.print_exception(error)
        self.notice(f"failed.{name}", f"{what}: {error!r}. EBPFPROF_DEBUG=1 shows where.")

    def notice_about(self, name: str, key: str, before: str, after: str) -> None:
        """One notice for all the files that share a key. They are listed within its text."""
        names = self._listed_files.setdefault(key, {})
        if name not in names:
            names[name] = None
            listed = ", ".join(map(as_text, itertools.islice(names, _LISTED)))
            rest = len(names) - _LISTED
            others = f" and {counted(rest, 'other file')}" if rest > 0 else ""
            self.notice(key, f"{before}{listed}{others}{after}")

    def process_id(self, image: Image) -> int:
        if image not in self._processes:
            self._threads[image] = {}
            self._announce(image)
        return image.id

    def thread_id(self, image: Image, tid: int) -> int:
        self.process_id(image)
        threads = self._threads[image]
        if tid not in threads:
            name = as_text(image.thread_names.get(tid, image.name))
            threads[tid] = Thread(next(self._thread_ids), image.id, tid, name)
            self.emit(threads[tid])
        return threads[tid].id

    def update(self, image: Image) -> None:
        """Sends the process and its threads again if their names, labels or ends have changed."""
        if image not in self._processes:
            return
        self._announce(image)
        threads = self._threads[image]
        for tid, known in list(threads.items()):
            if tid not in image.thread_names:
                del threads[tid]
            elif (name := as_text(image.thread_names[tid])) != known.name:
                threads[tid] = Thread(known.id, image.id, tid, name)
                self.emit(threads[tid])

    def forget(self, image: Image) -> None:
        self._processes.pop(image, None)
        self._threads.pop(image, None)

    def _announce(self, image: Image) -> None:
        end = None if image.end is None else self.since_start(image.end)
        name, start = as_text(image.name), self.since_start(image.start)
        process = Process(image.id, image.pid, name, start, end, image.labels)
        if self._processes.get(image) != process:
            self._processes[image] = process
            self.emit(process)


def as_text(name: str) -> str:
    """Names from the kernel are bytes, which need not be UTF-8."""
    return name.encode(errors="surrogateescape").decode(errors="replace")
