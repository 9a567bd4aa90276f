"""Keeps the results of jobs on disk, so that a binary is parsed once and not in every run."""

import contextlib
import hashlib
import os
import zlib
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec

import ebpfprof
from ebpfprof.common import cache, wire
from ebpfprof.common.files import Identity
from ebpfprof.common.remote.copies import copy_behind
from ebpfprof.worker.job import Job, R, Success, reply_type

MAX_BYTES = 256 << 20
_LEAST_BYTES = 16 << 10
"""What each entry counts as, which limits their number."""
_SMALL_FILE = 64 << 10
_PAGE = 4096
_PARSERS = ("arch", "common", "runtimes", "worker")


class ResultCache:
    """Any trouble with it is a miss."""

    def __init__(self) -> None:
        self._code = _code_version()
        self._written = MAX_BYTES

    def path(self, job: Job[Any], files: Sequence[int]) -> Path | None:
        """Where the result belongs while the files stay as they are; None if it is not kept."""
        if not job.cacheable or self._folder is None or not all(keys := list(map(_key, files))):
            return None
        key = wire.encode((self._code, type(job).__name__, job, keys))
        return self._folder / f"{hashlib.sha256(key).hexdigest()[:32]}.result"

    def get(self, job: Job[R], path: Path | None) -> Success[R] | None:
        with contextlib.suppress(OSError, wire.WireError):
            if path:
                os.utime(path)
                return next(wire.Decoder[Any](reply_type(type(job))).feed(path.read_bytes()), None)
        return None

    def put(self, path: Path, result: object) -> None:
        cache.write(path, data := wire.encode(Success(result)))
        self._written += max(len(data), _LEAST_BYTES)
        if self._written > MAX_BYTES // 8:
            self._written = 0
            with contextlib.suppress(OSError):
                _trim(path.parent)

    @cached_property
    def _folder(self) -> Path | None:
        return cache.trusted_folder()


def _code_version() -> tuple[int, list[str]]:
    """Other code may give other results: a checksum of ours, and the libraries' versions."""
    checksum = 0
    for package in _PARSERS:
        for folder, subfolders, names in os.walk(f"{ebpfprof.__path__[0]}/{package}"):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                with contextlib.suppress(OSError), open(f"{folder}/{name}", "rb", 0) as file:
                    checksum = zlib.crc32(file.read(), checksum)
    libraries = os.listdir(os.path.dirname(msgspec.__path__[0]))
    return checksum, sorted(name for name in libraries if name.endswith(".dist-info"))


def _key(fd: int) -> tuple[object, ...] | None:
    """Images with fixed timestamps can repeat an identity, so the first and last page count too:
    they hold the build id and the section headers."""
    if (copy := copy_behind(fd)) and (copy.arriving or copy.problem):
        return None
    try:
        size = (status := os.fstat(fd)).st_size
        # Our own copy of the vDSO has nothing but its contents. Another user's file must not go by
        # them: it could be changed while it is parsed, and changed back.
        if size <= _SMALL_FILE and status.st_uid == os.geteuid() and not status.st_nlink:
            return (os.pread(fd, size, 0),)
        ends = os.pread(fd, _PAGE, 0), os.pread(fd, _PAGE, max(size - _PAGE, 0))
        # A FUSE server can claim any identity, so a remote file never shares a local one's key.
        return bool(copy), copy.identity if copy else Identity.of(fd), *ends
    except OSError:
        return None


def _trim(folder: Path) -> None:
    """Drops the least recently used, and what earlier versions have left."""
    files = [(p.stat(), p) for p in folder.iterdir() if p.suffix in (".result", ".table")]
    kept = 0
    for status, path in sorted(files, key=lambda file: -file[0].st_mtime):
        kept += max(status.st_size, _LEAST_BYTES)
        if kept > MAX_BYTES:
            path.unlink()
