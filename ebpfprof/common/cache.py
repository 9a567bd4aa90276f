"""The folder in which the root process keeps what is slow to compute. Any trouble is a miss."""

import contextlib
import os
from pathlib import Path

DEFAULT_FOLDER = "/var/cache/ebpfprof"


def trusted_folder() -> Path | None:
    """None unless only root can write it."""
    folder = Path(os.environ.get("EBPFPROF_CACHE_DIR", DEFAULT_FOLDER))
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    return folder if status.st_uid == 0 and not status.st_mode & 0o022 else None


def write(path: Path, data: bytes) -> None:
    """A reader finds either all of the data or the previous file."""
    unfinished = path.with_name(f"{os.urandom(8).hex()}{path.suffix}")
    with contextlib.suppress(OSError):
        try:
            unfinished.write_bytes(data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
