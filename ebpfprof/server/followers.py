"""The pages that follow a live recording, so that none of them misses its end."""

import threading
import time

_SILENCE_S = 5
"""A page asks every second. One that has not for this long is closed or asleep."""
_LONGEST_WAIT_S = 10


class Followers:
    def __init__(self) -> None:
        self._heard_at: dict[str, float] = {}
        self._gone: set[str] = set()
        self._changed = threading.Condition()

    def __bool__(self) -> bool:
        with self._changed:
            self._drop_silent()
            return bool(self._heard_at)

    def add(self, page: str) -> None:
        with self._changed:
            self._drop_silent()
            if page not in self._gone:  # Its last question may arrive after its goodbye.
                self._heard_at[page] = time.monotonic()

    def remove(self, page: str) -> None:
        with self._changed:
            self._gone.add(page)
            self._heard_at.pop(page, None)
            self._changed.notify_all()

    def wait(self) -> None:
        """Until each has fetched its last update, or has gone silent."""
        deadline = time.monotonic() + _LONGEST_WAIT_S
        with self._changed:
            while self and (now := time.monotonic()) < deadline:
                self._changed.wait(min(min(self._heard_at.values()) + _SILENCE_S, deadline) - now)

    def _drop_silent(self) -> None:
        oldest = time.monotonic() - _SILENCE_S
        self._heard_at = {page: at for page, at in self._heard_at.items() if at > oldest}
