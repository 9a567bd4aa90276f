"""Unwind tables on disk, in a folder that only root can write."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

import ebpfprof
from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.common import wire
from ebpfprof.common.files import Identity
from ebpfprof.worker.jobs.tables import Table

DEFAULT_FOLDER = "/var/cache/ebpfprof"
MAX_BYTES = 256 << 20
_MAKERS = ("arch", "common", "runtimes", "worker")


class TableCache:
    """Any trouble with it is a miss."""

    def __init__(self) -> None:
        self._folder = _trusted(Path(os.environ.get("EBPFPROF_CACHE_DIR", DEFAULT_FOLDER)))
        # Tables that other code has made may differ, so the code's own files are in every key.
        package = Path(ebpfprof.__file__).parent
        sources = sorted(path for part in _MAKERS for path in (package / part).rglob("*.py"))
        self._maker = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, sources)]
        self._written = MAX_BYTES

    def get(self, binary: Binary) -> Table | None:
        if (path := self._path(binary)) is None:
            return None
        try:
            data = path.read_bytes()
            os.utime(path)
            return next(wire.Decoder[Table](Table).feed(data), None)
        except (OSError, wire.WireError):
            return None

    def put(self, binary: Binary, table: Table) -> None:
        if (path := self._path(binary)) is None:
            return
        with contextlib.suppress(OSError):
            fd, unfinished = tempfile.mkstemp(dir=path.parent, suffix=".table")
            with open(fd, "wb") as file:
                self._written += file.write(wire.encode(table))
            os.replace(unfinished, path)
            if self._written > MAX_BYTES // 8:
                self._written = 0
                _trim(path.parent)

    def _path(self, binary: Binary) -> Path | None:
        if self._folder is None or binary.path == VDSO or not binary.identity or binary.overwritten:
            return None
        key = repr((self._maker, binary.identity, [Identity.of(fd) for fd in binary.debug_files]))
        return self._folder / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.table"


def _trusted(folder: Path) -> Path | None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == 0 and not status.st_mode & 0o022 else None


def _trim(folder: Path) -> None:
    files = [(path.stat(), path) for path in folder.glob("*.table")]
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        kept += status.st_size
        if kept > MAX_BYTES:
            path.unlink()
