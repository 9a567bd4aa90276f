"""Downloads debug files from the servers in DEBUGINFOD_URLS."""

import os
import time
from collections.abc import Iterator
from typing import IO

from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.symbolize.sources import DebugId, matching

# These take 40 ms and 8 MB, and cannot be imported later, when the worker has given up root.
if os.environ.get("DEBUGINFOD_URLS"):
    import encodings.idna  # noqa: F401
    import http.client
    import tempfile
    import urllib.error
    import urllib.request

MAX_SECONDS = 120
_SILENCE_SECONDS = 10
_MAX_BYTES = 2 << 30
_RETRY_SECONDS = 300

_unreachable_until: dict[str, float] = {}


def servers() -> list[str]:
    urls = os.environ.get("DEBUGINFOD_URLS", "").split()
    return [url.rstrip("/") for url in urls if url.startswith(("http://", "https://"))]


def download(build_id: str) -> IO[bytes] | None:
    """A nameless temporary file that has this build id."""
    deadline = time.monotonic() + min(_setting("DEBUGINFOD_MAXTIME", MAX_SECONDS), MAX_SECONDS)
    for server in servers() if build_id else ():
        if time.monotonic() < _unreachable_until.get(server, 0):
            continue
        file = _temporary_file()
        try:
            file.writelines(_body(f"{server}/buildid/{build_id}/debuginfo", deadline))
            file.flush()
            found: ElfFile | None = next(matching(DebugId(build_id, None), [file.fileno()]), None)
            if found and found.sections:
                return file
        except (urllib.error.HTTPError, _OverLimit):
            pass
        except (OSError, ValueError, http.client.HTTPException):
            # Or else every binary of the target would wait for the same dead server.
            _unreachable_until[server] = time.monotonic() + _RETRY_SECONDS
        file.close()
    return None


class _OverLimit(Exception):
    pass


def _body(url: str, deadline: float) -> Iterator[bytes]:
    room = _setting("DEBUGINFOD_MAXSIZE", _MAX_BYTES)
    silence = min(_setting("DEBUGINFOD_TIMEOUT", _SILENCE_SECONDS), deadline - time.monotonic())
    if silence <= 0:
        raise _OverLimit
    with urllib.request.urlopen(url, timeout=silence) as response:
        if (response.length or 0) > room:
            raise _OverLimit
        while piece := response.read1(1 << 18):
            room -= len(piece)
            if room < 0 or time.monotonic() > deadline:
                raise _OverLimit
            yield piece


def _temporary_file() -> IO[bytes]:
    try:
        return tempfile.TemporaryFile(dir="/var/tmp")  # On disk, where /tmp is often in memory.
    except OSError:
        return open(os.memfd_create("debuginfo"), "w+b")


def _setting(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return (int(value) if value.isdecimal() else 0) or default
