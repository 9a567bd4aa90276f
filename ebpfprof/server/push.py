"""Sends the CPU profile to Pyroscope's `/ingest`, a few seconds at a time."""

import base64
import http.client
import io
import re
import ssl
import threading
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from urllib.parse import unquote, urlencode, urlsplit

from ebpfprof import __version__, formats
from ebpfprof.errors import UserError
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import SECOND
from ebpfprof.recording.selection import Selection

INTERVAL_S = 10
SETTLE_S = 10
"""Events that wait for an unwind table, and names, come this much later at most, as a rule."""
MAX_SPOOL_BYTES = 16 << 20
MAX_ATTEMPTS = 10
MAX_PAUSE_S = 60
TIMEOUT_S = 10
OUTCOMES = ("sent", "refused", "dropped")
_WORTH_RETRYING = (408, 429)


@dataclass
class _Upload:
    query: str
    body: bytes
    attempts: int = 0


class Pusher:
    """One thread cuts profiles into a spool and another sends them, so a dead target stops only
    the second. Redirects and proxies are not followed: profiles go to the given URL alone."""

    def __init__(self, url: str, warn: Callable[[str], None]) -> None:
        self._url, self._warn = urlsplit(url), warn
        self._tls = ssl.create_default_context() if self._url.scheme == "https" else None
        self._format = formats.load("pprof")
        self._spool: deque[_Upload] = deque()
        self._changed = threading.Condition()
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._all_cut = self._failing = False
        self.outcomes = Counter(dict.fromkeys(OUTCOMES, 0))

    @property
    def spooled_bytes(self) -> int:
        with self._changed:
            return sum(len(upload.body) for upload in self._spool)

    def start(self, reading: Callable[[], AbstractContextManager[Recording]], from_ns: int) -> None:
        self._threads = [
            threading.Thread(target=self._cut, args=(reading, from_ns), daemon=True),
            threading.Thread(target=self._send_all, daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """Sends the rest, if that can be done at once."""
        self._stopping.set()
        deadline = time.monotonic() + 3
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))

    def _cut(self, reading: Callable[[], AbstractContextManager[Recording]], start: int) -> None:
        last = False
        while not last:
            last = self._stopping.wait(INTERVAL_S)
            try:
                with reading() as recording:
                    end = recording.duration_ns
                    end = end + SECOND - 1 if last else end - SETTLE_S * SECOND
                    if (end := end - end % SECOND) > start:
                        self._add(self._upload(recording, start, end))
                        start = end
            except UserError:
                continue  # the next profile covers this time too
        with self._changed:
            self._all_cut = True
            self._changed.notify()

    def _upload(self, recording: Recording, start: int, end: int) -> _Upload:
        body = io.BytesIO()
        self._format.write(recording.latest_run(), Selection(start_ns=start, end_ns=end), body)
        host = re.sub(r"[^\w.-]", "_", str(recording.run.host.get("hostname", "")), flags=re.ASCII)
        origin = recording.run.started_unix_ns
        query = {
            "name": f"ebpfprof{{hostname={host or 'unknown'}}}",
            "from": (origin + start) // SECOND,
            "until": (origin + end) // SECOND,
            "format": "pprof",
            "spyName": "ebpfprof",
        }
        return _Upload(urlencode(query), body.getvalue())

    def _add(self, upload: _Upload) -> None:
        with self._changed:
            self._spool.append(upload)
            while self.spooled_bytes > MAX_SPOOL_BYTES:
                self._spool.popleft()
                self.outcomes["dropped"] += 1
            self._changed.notify()

    def _send_all(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._spool or self._all_cut)
                if not self._spool:
                    return
                upload = self._spool.popleft()
            outcome, problem = self._send(upload)
            while outcome is None and upload.attempts < MAX_ATTEMPTS:
                self._tell(problem)
                if self._stopping.wait(min(2 ** (upload.attempts - 1), MAX_PAUSE_S)):
                    break
                outcome, problem = self._send(upload)
            self._tell(problem)
            with self._changed:
                self.outcomes[outcome or "dropped"] += 1

    def _send(self, upload: _Upload) -> tuple[str | None, str]:
        """The outcome, or None if it is worth another attempt; and what went wrong."""
        upload.attempts += 1
        url, host = self._url, self._url.hostname or ""
        headers = {
            "Content-Type": "application/octet-stream",
            "User-Agent": f"ebpfprof/{__version__}",
        }
        if url.username is not None:
            login = f"{unquote(url.username)}:{unquote(url.password or '')}".encode()
            headers["Authorization"] = f"Basic {base64.b64encode(login).decode()}"
        connection = (
            http.client.HTTPSConnection(host, url.port, timeout=TIMEOUT_S, context=self._tls)
            if self._tls
            else http.client.HTTPConnection(host, url.port, timeout=TIMEOUT_S)
        )
        path = f"{url.path.rstrip('/').removesuffix('/ingest')}/ingest?{upload.query}"
        try:
            connection.request("POST", path, upload.body, headers)
            status = connection.getresponse().status
        except (OSError, UnicodeError, http.client.HTTPException) as error:
            return None, getattr(error, "strerror", None) or str(error) or type(error).__name__
        finally:
            connection.close()
        if 200 <= status < 300:
            return "sent", ""
        passing = status >= 500 or status in _WORTH_RETRYING
        return None if passing else "refused", f"HTTP status {status}"

    def _tell(self, problem: str) -> None:
        if bool(problem) != self._failing:
            self._failing, host = bool(problem), self._url.hostname
            self._warn(
                f"Cannot push to {host}: {problem}. Collection goes on; check the URL of --push."
                if problem
                else f"Pushing to {host} works again."
            )
