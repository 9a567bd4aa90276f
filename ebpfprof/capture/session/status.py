"""A live line at the foot of the terminal. Whatever a command prints scrolls above it."""

import contextlib
import os
from collections.abc import Iterator

_STDERR = 2
_SAVE, _RESTORE, _CLEAR = "\x1b7", "\x1b8", "\x1b[2K"


class StatusLine:
    def __init__(self) -> None:
        self.enabled = os.isatty(_STDERR) and os.environ.get("TERM") != "dumb"
        self._rows = 0

    @contextlib.contextmanager
    def hidden(self) -> Iterator[None]:
        """Gives the shell its whole terminal back until the next `show`, as for Ctrl-Z."""
        self.clear()
        yield

    def show(self, text: str) -> None:
        with contextlib.suppress(OSError):
            if not self.enabled or _in_background():
                return
            columns, rows = os.get_terminal_size(_STDERR)
            columns, rows = columns or 80, rows or 24
            if rows != self._rows:
                self._rows = rows
                # Make room below the cursor, then keep the last row from scrolling.
                _write(f"\x1bD\x1b[A{_SAVE}\x1b[1;{rows - 1}r{_RESTORE}")
            _write(f"{_SAVE}\x1b[{rows};1H{_CLEAR}\x1b[7m {text[: columns - 3]} \x1b[m{_RESTORE}")

    def clear(self) -> None:
        if self._rows:
            with contextlib.suppress(OSError):
                _write(f"{_SAVE}\x1b[r\x1b[{self._rows};1H{_CLEAR}{_RESTORE}")
            self._rows = 0


def _in_background() -> bool:
    try:
        return os.tcgetpgrp(_STDERR) != os.getpgrp()
    except OSError:  # not our controlling terminal
        return False


def _write(text: str) -> None:
    os.write(_STDERR, text.encode())
