"""Detects that a recording was moved, deleted or replaced while open. SQLite does not."""

import os
from contextlib import suppress
from pathlib import Path

from ebpfprof.recording.destination import SIDE_FILES

Identity = tuple[int, int]


def identity(path: Path | str) -> Identity | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_dev, found.st_ino


def beside(path: Path, why: str) -> Path:
    """A new name in the same folder."""
    return path.with_name(f"{path.name}.{why}-{os.urandom(4).hex()}")


class FileTracker:
    """Tracks an open database in WAL mode through renames, deletions and replacements."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(path))
        # Closing any other kind of descriptor would drop SQLite's locks.
        self._fd = os.open(self.path, os.O_PATH)
        self._identity = identity(self._link)
        self._side_files = {suffix: identity(f"{self.path}{suffix}") for suffix in ("-wal", "-shm")}

    @property
    def _link(self) -> str:
        return f"/proc/self/fd/{self._fd}"

    @property
    def in_place(self) -> bool:
        return identity(self.path) == self._identity

    def current(self) -> Path | None:
        """Where it is now; None if it has been deleted."""
        if self.in_place:
            return self.path
        path = Path(os.readlink(self._link))
        # NFS renames a deleted file, until it is closed.
        kept = identity(path) == self._identity and not path.name.startswith(".nfs")
        return path if kept else None

    def was_deleted(self) -> bool:
        """Whether the file is gone, and at most an empty file has taken its path."""
        if self.current():
            return False
        try:
            return not self.path.stat().st_size
        except OSError:
            return True

    def has_lost_its_log(self) -> bool:
        return self.in_place and len(self._own_side_files()) < len(self._side_files)

    def stamp(self) -> tuple[int, int]:
        """Changes whenever anybody writes to the main file."""
        found = os.fstat(self._fd)
        return found.st_size, found.st_mtime_ns

    def remove_side_files(self) -> None:
        """SQLite would take them for those of the next file of that name."""
        for name in self._own_side_files():
            with suppress(FileNotFoundError):
                os.unlink(name)

    def rename_occupant(self) -> Path:
        """Renames the file that has taken our path, with those side files that are not ours."""
        self.remove_side_files()
        aside = beside(self.path, "found")
        for suffix in SIDE_FILES:
            with suppress(FileNotFoundError):
                os.rename(f"{self.path}{suffix}", f"{aside}{suffix}")
        return aside

    def close(self) -> None:
        os.close(self._fd)

    def _own_side_files(self) -> list[str]:
        names = {f"{self.path}{suffix}": own for suffix, own in self._side_files.items()}
        return [name for name, own in names.items() if identity(name) == own]
