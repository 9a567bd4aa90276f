"""Notices what others do to a file that is being written. SQLite would go on without a word."""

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


class Whereabouts:
    """Of a database in WAL mode that is open."""

    def __init__(self, path: Path) -> None:
        self.home = Path(os.path.realpath(path))
        # Closing any other kind of descriptor would drop SQLite's locks.
        self._fd = os.open(self.home, os.O_PATH)
        self._identity = identity(self._link)
        self._side_files = {suffix: identity(f"{self.home}{suffix}") for suffix in ("-wal", "-shm")}

    @property
    def _link(self) -> str:
        return f"/proc/self/fd/{self._fd}"

    @property
    def at_home(self) -> bool:
        return identity(self.home) == self._identity

    def current(self) -> Path | None:
        """Where it is now; None if it has been deleted."""
        if self.at_home:
            return self.home
        path = Path(os.readlink(self._link))
        # NFS renames a deleted file, until it is closed.
        kept = identity(path) == self._identity and not path.name.startswith(".nfs")
        return path if kept else None

    def was_deleted(self) -> bool:
        """And not replaced, unless by an empty file."""
        if self.current():
            return False
        try:
            return not self.home.stat().st_size
        except OSError:
            return True

    def has_lost_its_log(self) -> bool:
        return self.at_home and len(self._own_side_files()) < len(self._side_files)

    def stamp(self) -> tuple[int, int]:
        """Changes whenever anybody writes to the main file."""
        found = os.fstat(self._fd)
        return found.st_size, found.st_mtime_ns

    def remove_side_files(self) -> None:
        """SQLite would take them for those of the next file of that name."""
        for name in self._own_side_files():
            with suppress(FileNotFoundError):
                os.unlink(name)

    def set_aside_occupant(self) -> Path:
        """Renames whatever is at home, with those side files that are not ours."""
        self.remove_side_files()
        aside = beside(self.home, "found")
        for suffix in SIDE_FILES:
            with suppress(FileNotFoundError):
                os.rename(f"{self.home}{suffix}", f"{aside}{suffix}")
        return aside

    def close(self) -> None:
        os.close(self._fd)

    def _own_side_files(self) -> list[str]:
        names = {f"{self.home}{suffix}": own for suffix, own in self._side_files.items()}
        return [name for name, own in names.items() if identity(name) == own]
