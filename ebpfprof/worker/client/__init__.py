"""The root process's handle on the worker process. Only `call`, `drain` and `close` ever wait."""

import os
import select
import signal
import time
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from ebpfprof.common import wire
from ebpfprof.common.remote.copies import copy_behind, follow_arrivals
from ebpfprof.worker.client import descriptors, spawn
from ebpfprof.worker.client.cache import ResultCache
from ebpfprof.worker.client.lane import Lane, Task
from ebpfprof.worker.job import MAX_FILES, Failure, Job, R, Settings

_MEMORY_BYTES = min(4 << 30, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)
_REMEMBERED_FAILURES = 256


class Worker:
    """Runs jobs in an unprivileged process, and replaces that process when it dies or hangs.

    The process lives no longer than the thread that started it.
    """

    def __init__(
        self,
        memory_bytes: int = _MEMORY_BYTES,
        job_files: Sequence[Path] = (),
        fork: bool = False,
        on_demand: bool = False,
        snapshots: bool = False,
    ) -> None:
        """`job_files` define jobs beyond those of `worker/jobs/`. For `fork`, see `spawn.fork`.
        With `on_demand`, the process starts with the first job that the cache cannot answer.
        Only a worker for `snapshots` can take them."""
        self.restarts, self._snapshots = 0, snapshots
        self._memory_bytes = memory_bytes
        self._job_files = [str(path) for path in job_files]
        self._epoll = select.epoll()
        self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._epoll.register(self._wakeup, select.EPOLLIN)
        self._lanes = self._urgent, self._slow = Lane(self._epoll), Lane(self._epoll)
        self._finished: deque[tuple[Task, Any]] = deque()
        self._failed: deque[Hashable] = deque(maxlen=_REMEMBERED_FAILURES)
        self._process: spawn.Child | None = None
        self._waiting: list[Task] = []
        """Jobs that wait for the local copies of remote files."""
        self._dying: list[spawn.Child] = []
        self._cache = ResultCache()
        if not on_demand:
            self._start(fork)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def pid(self) -> int | None:
        """None between a crash and the next job."""
        return self._process.pid if self._process else None

    @property
    def busy(self) -> bool:
        """Some callback has yet to run."""
        return bool(self._finished or self._waiting) or any(
            lane.running or lane.queue for lane in self._lanes
        )

    @property
    def backlog(self) -> int:
        """The jobs that wait for their turn."""
        return sum(len(lane.queue) for lane in self._lanes)

    def fileno(self) -> int:
        """Readable when `pump` has work. It stays the same across restarts."""
        return self._epoll.fileno()

    def submit(
        self,
        job: Job[R],
        files: Sequence[int],
        done: Callable[[R | Failure], None],
        first: bool = False,
    ) -> None:
        """Queue a job with copies of `files`. A later `pump` calls `done`, exactly once.

        With `first` it goes to the head of its queue.
        """
        if len(files) > MAX_FILES:
            raise ValueError(f"a job takes at most {MAX_FILES} files")
        task = Task(job, [], done, first)
        try:
            task.files.extend(map(descriptors.hold, files))
        except OSError as error:
            self._finish(task, Failure(f"cannot pass a file to the worker: {error.strerror}"))
            return
        self._waiting.append(task)
        self._dispatch()

    def call(self, job: Job[R], files: Sequence[int]) -> R | Failure:
        """Run a job and wait for it. Callbacks of other jobs run meanwhile."""
        outcome: list[R | Failure] = []
        self.submit(job, files, outcome.append)
        while not outcome:
            self._epoll.poll(0.25)
            self.pump()
        return outcome[0]

    def cached(self, job: Job[R], files: Sequence[int]) -> R | None:
        """The result, if an earlier run has left it on disk. `submit` looks there too."""
        found = self._cache.get(job, self._cache.path(job, files))
        return found.result if found else None

    def pump(self) -> None:
        """Move messages, enforce time limits and run callbacks. Call it a few times a second.

        After a callback `fileno` is readable once more, so that a loop sees what that has done.
        """
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)
        self._dying = [process for process in self._dying if process.poll() is None]
        self._collect()
        self._dispatch()
        while self._finished:
            task, outcome = self._finished.popleft()
            task.done(outcome)
            os.eventfd_write(self._wakeup, 1)

    def drain(self, seconds: float) -> None:
        """Pumps once, and goes on for at most this long while there are jobs."""
        deadline = time.monotonic() + seconds
        self.pump()
        while self.busy and (left := deadline - time.monotonic()) > 0:
            self._epoll.poll(left)
            self.pump()

    def close(self) -> None:
        """End the process. Unfinished jobs are dropped without their callbacks."""
        if self._epoll.closed:
            return
        for task in (*self._kill(), *self._urgent.queue, *self._slow.queue, *self._waiting):
            task.close_files()
        for lane in self._lanes:
            lane.queue.clear()
        self._finished.clear()
        self._waiting.clear()
        for process in self._dying:
            process.wait(2)  # It may be stuck in a dead network file system.
        self._epoll.close()
        os.close(self._wakeup)

    def _collect(self) -> None:
        broken = None
        for lane in self._lanes:
            lane.send()
            try:
                if finished := lane.receive():
                    self._conclude(*finished)
            except wire.WireError as error:
                self._abort(lane.running, f"the worker's reply is not valid: {error}")
            except OSError:
                broken = lane  # Read on: the other lane may hold a complete reply.
        if broken:
            suspects = [lane.running for lane in self._lanes if lane.running]
            self._abort(suspects[0] if len(suspects) == 1 else None, self._cause_of_death())
        for lane in self._lanes:
            if lane.running and lane.overdue:
                self._abort(lane.running, f"it took more than {lane.running.job.seconds:g} s")

    def _cause_of_death(self) -> str:
        # Sockets close a moment before there is an exit status, so we may not learn it.
        status = self._process.poll() if self._process else None
        if status is not None and status < 0:
            return f"the worker crashed ({signal.strsignal(-status)})"
        return "the worker crashed"

    def _abort(self, guilty: Task | None, reason: str) -> None:
        """Kills the worker and requeues the other jobs. If no job is known to be guilty, each
        gets one more attempt, alone."""
        for task in self._kill():
            if task is guilty or task.interrupted:
                self._conclude(task, Failure(reason))
            else:
                task.interrupted = guilty is None
                self._lane_of(task).queue.appendleft(task)

    def _admit(self) -> None:
        """A job fails without its first file. It does without the others, which are debug files."""
        follow_arrivals()
        waiting, self._waiting = self._waiting, []
        for task in waiting:
            copies = list(map(copy_behind, task.files))
            if arriving := next((copy for copy in copies if copy and copy.arriving), None):
                self._waiting.append(task)
                with suppress(FileExistsError):  # It leaves the set when it is closed.
                    self._epoll.register(arriving.channel, select.EPOLLIN)
            elif copies and copies[0] and copies[0].problem:
                self._finish(task, Failure(copies[0].problem))
            else:
                self._enqueue(task)

    def _enqueue(self, task: Task) -> None:
        task.cache_path = self._cache.path(task.job, task.files)
        if found := self._cache.get(task.job, task.cache_path):
            self._finish(task, found.result)
        elif task.first:
            self._lane_of(task).queue.appendleft(task)
        else:
            self._lane_of(task).queue.append(task)

    def _dispatch(self) -> None:
        self._admit()
        for lane, other in (self._lanes, self._lanes[::-1]):
            while lane.queue and not lane.running and _may_start(lane.queue[0], other):
                try:
                    if self._process is None:
                        self._cache = ResultCache()  # The installation may have changed.
                        self._start()
                        self.restarts += 1
                except OSError as error:
                    self._kill()
                    reason = f"the worker cannot start: {error.strerror}"
                    self._finish(lane.queue.popleft(), Failure(reason))
                else:
                    task = lane.queue[0]
                    if self._failed and task.subject in self._failed:
                        task.job = task.job.fallback() or task.job
                    lane.start_next()
                    lane.send()

    def _lane_of(self, task: Task) -> Lane:
        return self._urgent if task.job.urgent else self._slow

    def _conclude(self, task: Task, outcome: object) -> None:
        if isinstance(outcome, Failure) and task.job.fallback():
            self._failed.append(task.subject)
            self._lane_of(task).queue.appendleft(task)
            return
        # The path differs by now if a file has changed while the worker read it.
        path = None if isinstance(outcome, Failure) else task.cache_path
        if path and path == self._cache.path(task.job, task.files):
            self._cache.put(path, outcome)
        self._finish(task, outcome)

    def _finish(self, task: Task, outcome: object) -> None:
        task.close_files()
        self._finished.append((task, outcome))
        os.eventfd_write(self._wakeup, 1)

    def _start(self, fork: bool = False) -> None:
        with ExitStack() as ends:
            lanes = [ends.enter_context(lane.connect()).fileno() for lane in self._lanes]
            limit, files = self._memory_bytes, self._job_files
            settings = Settings(os.getpid(), lanes, limit, files, self._snapshots)
            self._process = spawn.fork(settings) if fork else spawn.execute(settings)

    def _kill(self) -> list[Task]:
        """Returns the jobs that were in flight."""
        if self._process is not None:
            self._process.kill()
            self._dying.append(self._process)
            self._process = None
        return [task for lane in self._lanes if (task := lane.disconnect())]


def _may_start(task: Task, other: Lane) -> bool:
    """An interrupted job runs alone, so that a second crash shows who is guilty."""
    if other.running:
        return not (task.interrupted or other.running.interrupted)
    return task.interrupted or not (other.queue and other.queue[0].interrupted)
