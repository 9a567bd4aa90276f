"""Tracks the browser tabs that poll a live recording, so that the server can wait for them."""

import threading
import time

_SILENCE_S = 5
"""A page polls every second. One that has not polled for this long is closed or asleep."""
_LONGEST_WAIT_S = 10


class LivePages:
    def __init__(self) -> None:
        self._polled_at: dict[str, float] = {}
        self._left: set[str] = set()
        self._changed = threading.Condition()

    def __bool__(self) -> bool:
        with self._changed:
            self._drop_silent()
            return bool(self._polled_at)

    def add(self, page: str) -> None:
        with self._changed:
            self._drop_silent()
            if page not in self._left:  # Its last poll may arrive after it has left.
                self._polled_at[page] = time.monotonic()

    def remove(self, page: str) -> None:
        with self._changed:
            self._left.add(page)
            self._polled_at.pop(page, None)
            self._changed.notify_all()

    def wait(self) -> None:
        """Waits until each page has fetched its last update, or has gone silent."""
        deadline = time.monotonic() + _LONGEST_WAIT_S
        with self._changed:
            while self and (now := time.monotonic()) < deadline:
                self._changed.wait(min(min(self._polled_at.values()) + _SILENCE_S, deadline) - now)

    def _drop_silent(self) -> None:
        oldest = time.monotonic() - _SILENCE_S
        self._polled_at = {page: at for page, at in self._polled_at.items() if at > oldest}
