"""Sends the CPU profile to Pyroscope, a few seconds at a time.

The store is the queue. A file beside it says how far it has been sent, so that the next run goes on
from there.
"""

import contextlib
import encodings.idna  # noqa: F401  # http.client would import it on first use.
import io
import os
import threading
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from ebpfprof.common import text
from ebpfprof.common.errors import UserError
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.formats.pprof import ProfileHeader, compress
from ebpfprof.recording import query
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.server import wall_clock
from ebpfprof.server.ingest import IngestClient, PushResult
from ebpfprof.server.pyroscope import SETTLE_NS, Limits, by_series, encode_within, encoder
from ebpfprof.server.settings import PushSettings

PROFILE_NS = 10 * SECOND
MAX_AGE_NS = 55 * 60 * SECOND
"""Pyroscope refuses what is older than an hour."""
IDLE_PAUSE_S = 10.0
CATCH_UP_PAUSE_S = 0.1
MAX_PAUSE_S = 60.0
STOP_WAIT_S = 3.0
_FEWEST_SAMPLES = 100

OpenRecording = Callable[[], AbstractContextManager[Recording]]


class _Upload(NamedTuple):
    profile: bytes
    header: ProfileHeader
    hostname: str
    end_ns: int


class PushCursor:
    """The time of the store before which nothing is left to send."""

    def __init__(self, store: Path) -> None:
        self._path = store.with_name(f"{store.name}.pushed")
        self.time_ns = 0

    def resume(self, run_start_ns: int) -> None:
        """Starts at this run if the cursor file is missing, or belongs to a replaced store."""
        try:
            with open(self._open(os.O_RDONLY), "rb") as file:
                saved = int(file.read(32))
        except (OSError, ValueError):
            saved = run_start_ns
        self.move(saved if 0 <= saved <= run_start_ns else run_start_ns)

    def move(self, time_ns: int) -> None:
        self.time_ns = time_ns
        # One small write in place survives kill -9, and needs no room on a full disk.
        with contextlib.suppress(OSError), open(self._open(os.O_WRONLY | os.O_CREAT), "wb") as file:
            file.write(b"%020d\n" % time_ns)

    def _open(self, flags: int) -> int:
        return os.open(self._path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600)


class Pusher:
    def __init__(self, settings: PushSettings, store: Path, warn: Callable[[str], None]) -> None:
        self._ingest, self._cursor, self._warn = IngestClient(settings), PushCursor(store), warn
        self._store, self._limits = store, Limits()
        self._stopping = threading.Event()
        self._thread: threading.Thread | None = None
        self._last_failure = ""
        self._dropping = False
        self.outcomes = Counter(sent=0, refused=0, dropped=0)
        self.waiting_bytes = 0
        """The size of the profile that is being sent or retried."""

    @property
    def sent_until_ns(self) -> int:
        return self._cursor.time_ns

    def start(self, run_start_ns: int, reading: OpenRecording | None = None) -> None:
        """`reading` shares the HTTP server's reader, so that the store is in memory only once."""
        open_recording = reading or partial(_refreshed, Recording(self._store))
        self._cursor.resume(run_start_ns)
        self._thread = threading.Thread(target=self._run, args=(open_recording,), daemon=True)
        self._thread.start()

    def stop(self) -> None:
        """Sends the rest, if that can be done at once. Otherwise the next run does."""
        self._stopping.set()
        if self._thread:
            self._thread.join(STOP_WAIT_S)

    def _run(self, open_recording: OpenRecording) -> None:
        pause, retry_pause = IDLE_PAUSE_S, 1.0
        while True:
            last = self._stopping.wait(pause)
            try:
                with open_recording() as recording:
                    upload = self._next_upload(recording, last)
            except UserError:
                upload = None  # The store cannot be read just now.
            if upload and self._send(upload):
                pause, retry_pause = CATCH_UP_PAUSE_S, 1.0
            elif last:
                return
            elif upload:
                pause = min(retry_pause, MAX_PAUSE_S)
                retry_pause = 2 * pause
            else:
                pause = IDLE_PAUSE_S

    def _next_upload(self, recording: Recording, last: bool) -> _Upload | None:
        """Encodes the oldest profile that has not been sent."""
        now = recording.duration_ns
        settled = _round_down(now - SETTLE_NS, PROFILE_NS)
        if last:
            settled = _round_down(now, MILLISECOND) + MILLISECOND  # Events are timed to that.
        self._drop(recording, _round_down(now - MAX_AGE_NS, PROFILE_NS))
        end = self._cursor.time_ns
        while end < settled:
            # Where only sums by the minute are left, a range is empty until it spans a minute.
            start = self._cursor.time_ns
            end = min(_round_down(end, PROFILE_NS) + PROFILE_NS, settled)
            events = query.events(recording, Selection(start_ns=start, end_ns=end))
            if len(events.times) and events.times[0] < start:
                self._drop(recording, end)  # A part of this minute has been sent.
            elif len(events.times):
                start = max(start, _round_down(int(events.times[0]), PROFILE_NS))
                return self._first_part(recording, events, start, end)
        self._cursor.move(end)
        self.waiting_bytes = 0
        return None

    def _drop(self, recording: Recording, until_ns: int) -> None:
        if until_ns <= self._cursor.time_ns:
            return
        lost_ns = recording.recorded_in(Selection(start_ns=self._cursor.time_ns, end_ns=until_ns))
        self._cursor.move(until_ns)
        self.outcomes["dropped"] += -(-lost_ns // PROFILE_NS)
        if lost_ns and not self._dropping:
            self._dropping = True
            self._warn(
                f"Profiles have waited too long to be pushed to {self._ingest.host}, and are "
                f"dropped ({text.duration(lost_ns)} so far). The store still has them."
            )

    def _first_part(self, recording: Recording, events: EventRows, start: int, end: int) -> _Upload:
        """Splits by time, since Pyroscope drops a second profile of the same series and time."""
        while True:
            selection = Selection(start_ns=start, end_ns=end)
            header = wall_clock.corrected(ProfileHeader.of(recording, selection))
            encode, rows = encoder(recording, selection, header), by_series(recording, events)
            if events.times[0] == events.times[-1]:
                profile = encode_within(self._limits, encode, rows)
                break
            share = self._limits.samples / len(rows.stacks)
            if share >= 1:
                profile = encode(rows)
                if (share := self._limits.size / len(profile)) >= 1:
                    break
            middle = events.times[int(0.9 * share * len(events.times))]
            end = int(max(middle, events.times[0] + MILLISECOND))
            events = events.take(events.times < end)
        compress([profile], body := io.BytesIO())
        return _Upload(body.getvalue(), header, recording.run.host.hostname, end)

    def _send(self, upload: _Upload) -> bool:
        """False if it should be tried again after a pause."""
        self.waiting_bytes = len(upload.profile)
        result, problem = self._ingest.post(upload.profile, upload.header, upload.hostname)
        if result is PushResult.TOO_LARGE and self._limits.samples > _FEWEST_SAMPLES:
            self._limits = Limits(self._limits.samples // 2, self._limits.size // 2)
            return True
        self._warn_on_change(result, problem)
        if result is PushResult.RETRY:
            return False
        self._cursor.move(upload.end_ns)
        self.waiting_bytes = 0
        self.outcomes["sent" if result is PushResult.ACCEPTED else "refused"] += 1
        return True

    def _warn_on_change(self, result: PushResult, problem: str) -> None:
        """Compares results without the server's reason, which may contain a timestamp."""
        failure = problem and f"{result.name} {problem.partition(' (')[0]}"
        if failure == self._last_failure:
            return
        self._last_failure, host = failure, self._ingest.host
        if result is PushResult.ACCEPTED:
            self._dropping = False
            self._warn(f"Pushing to {host} works again.")
        elif result is PushResult.RETRY:
            self._warn(
                f"Cannot push to {host}: {problem}. Profiles wait in the store for up to "
                f"{MAX_AGE_NS // (60 * SECOND)} minutes; check --push and --push-tenant."
            )
        else:
            self._warn(f"{host} refuses profiles: {problem}. They are not sent again.")


def _refreshed(recording: Recording) -> AbstractContextManager[Recording]:
    recording.refresh()
    return contextlib.nullcontext(recording)


def _round_down(time_ns: int, step_ns: int) -> int:
    return time_ns - time_ns % step_ns
