"""Messages for the user that must not change the outcome, even when nobody can read them."""

import contextlib
import sys

from ebpfprof.common.text import printable


def say(line: str) -> None:
    """It may quote a target's names, which must not control the terminal."""
    with contextlib.suppress(OSError):
        sys.stderr.write(f"{printable(line)}\n")
        sys.stderr.flush()


def warn(text: str) -> None:
    say(f"ebpfprof: {text}")
