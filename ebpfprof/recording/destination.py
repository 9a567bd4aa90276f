"""Claims the path of a new recording, without losing what was there."""

import errno
import os
import stat
from contextlib import suppress
from pathlib import Path

from ebpfprof.common.errors import UserError
from ebpfprof.common.text import printable

SIDE_FILES = ("", "-wal", "-shm", "-journal")
"""The suffixes of a database and of the files that SQLite keeps beside it."""


class Destination:
    """A new, empty, private file. One that it replaces waits aside until `keep` or `undo`."""

    def __init__(self, path: Path, *, force: bool) -> None:
        self._path = path.absolute()
        self._set_aside: list[tuple[str, str]] = []
        try:
            if os.path.lexists(path):
                self._make_way(path, force)
            os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600))
        except OSError as error:
            self._put_back()
            raise cannot_write(path, error) from error

    def keep(self) -> None:
        """Deletes the replaced file."""
        for _, aside in self._set_aside:
            with suppress(OSError):
                os.unlink(aside)
        self._set_aside = []

    def undo(self) -> None:
        delete_database(self._path)
        self._put_back()

    def _make_way(self, path: Path, force: bool) -> None:
        mode = path.lstat().st_mode
        if not (stat.S_ISREG(mode) or stat.S_ISLNK(mode)) or path.is_dir():
            what = "a folder" if path.is_dir() else "not a regular file"
            raise UserError(f"{printable(str(path))} is {what}.", "Give -o the name of a file.")
        if not force:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        for suffix in SIDE_FILES:
            original = f"{self._path}{suffix}"
            if os.path.lexists(original):
                aside = f"{self._path}.old-{os.urandom(4).hex()}{suffix}"
                os.rename(original, aside)
                self._set_aside.append((original, aside))

    def _put_back(self) -> None:
        for original, aside in self._set_aside:
            os.replace(aside, original)
        self._set_aside = []


def delete_database(path: Path) -> None:
    for suffix in SIDE_FILES:
        with suppress(OSError):
            os.unlink(f"{path}{suffix}")


def cannot_write(path: Path, error: OSError) -> UserError:
    """The cause and remedy when an output file cannot be made."""
    name, folder = printable(str(path)), printable(str(path.parent.absolute()))
    if error.errno == errno.EEXIST:
        return UserError(
            f"{name} already exists.", "Choose another name with -o, or add --force to replace it."
        )
    if error.errno == errno.ENOENT:
        return UserError(
            f"Cannot write {name}: the folder {folder} does not exist.",
            "Create it, or choose another place with -o.",
        )
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return UserError(
            f"Cannot write {name}: the disk is full.",
            "Free some space, or choose another disk with -o.",
        )
    if error.errno in (errno.EACCES, errno.EPERM):
        return UserError(
            f"Cannot write {name}: permission denied for user {os.geteuid()} in {folder}.",
            "It is written without root's privileges: choose a folder of this user's with -o.",
        )
    return UserError(f"Cannot write {name}: {error.strerror}.", "Choose another place with -o.")
