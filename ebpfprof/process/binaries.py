"""The files that targets execute, held open and told apart by identity, never by path."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ebpfprof.files import open_regular
from ebpfprof.kernel.sideband import Mapped
from ebpfprof.kernel.x86_64 import PAGE_SIZE
from ebpfprof.process import procfs
from ebpfprof.worker.jobs.tables import Description

VDSO = "[vdso]"
FIRST_MODULE_ID = 0x100
"""Lower ids would make frames that look like plain addresses: see bpf/records.h."""
_DELETED = " (deleted)"


class Identity(NamedTuple):
    """What a user cannot forge, as they can a build id or a modification time."""

    device: int
    inode: int
    size: int
    changed_ns: int

    @classmethod
    def of(cls, fd: int) -> "Identity":
        status = os.fstat(fd)
        return cls(status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns)


@dataclass(eq=False)
class Binary:
    id: int
    """Its module id in frames and in the recording."""
    path: str
    fd: int | None
    root: int | None = None
    """The root folder of a process that maps it, until its debug files have been looked for."""
    description: Description | None = None
    debug_files: list[int] = field(default_factory=list)
    problem: str | None = None
    """Why it has no unwind table, or no further names."""
    has_table: bool = False
    ready: bool = False
    """Its table is in the kernel, or never will be."""

    def __post_init__(self) -> None:
        self.identity = None if self.fd is None else Identity.of(self.fd)
        self._contents = self._stamp()

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def files(self) -> list[int]:
        """For a job in the worker: the binary, then what may be its debug files."""
        return [] if self.fd is None else [self.fd, *self.debug_files]

    @property
    def overwritten(self) -> bool:
        """Our descriptor no longer reads what was mapped."""
        return self._stamp() != self._contents

    def forget_root(self) -> None:
        if self.root is not None:
            os.close(self.root)
            self.root = None

    def close(self) -> None:
        self.forget_root()
        for fd in self.files:
            os.close(fd)
        self.fd, self.debug_files = None, []

    def _stamp(self) -> tuple[int, int] | None:
        """Not the modification time, which `touch` changes. The first page has the build id."""
        if self.fd is None:
            return None
        try:
            size = os.fstat(self.fd).st_size
            last = max(0, size - PAGE_SIZE)
            ends = os.pread(self.fd, PAGE_SIZE, 0) + os.pread(self.fd, PAGE_SIZE, last)
        except OSError:
            return None
        return size, hash(ends)


class Binaries:
    def __init__(self) -> None:
        self.module_ids = itertools.count(FIRST_MODULE_ID)
        self.by_id: dict[int, Binary] = {}
        self._by_inode: dict[tuple[int, int], Binary] = {}
        self._by_identity: dict[Identity, Binary] = {}
        self._vdso = self._add(Binary(next(self.module_ids), VDSO, _copy_vdso()))

    def behind(self, mapped: Mapped) -> Binary | None:
        """The mapping's file, or None for code that is not in an ELF file."""
        if mapped.path == VDSO:
            return self._vdso
        if not mapped.inode:
            return None
        inode = (mapped.device, mapped.inode)
        known = self._by_inode.get(inode)
        # While we hold a file open its inode is not reused, so the number still stands for it.
        if known and known.fd is not None and Identity.of(known.fd) == known.identity:
            return known
        path = mapped.path.removesuffix(_DELETED)
        fd = _open_mapped(mapped, path)
        if fd is not None:
            binary = self._adopt(fd, path, mapped.tid)
        elif known and known.path == path and not known.overwritten:
            binary = known
        else:
            binary = self._add(Binary(next(self.module_ids), path, None))
        if binary:
            self._by_inode[inode] = binary
        return binary

    def at_path(self, path: str) -> Binary | None:
        """A file that a target is expected to map."""
        try:
            return self._adopt(open_regular(path), os.path.realpath(path), os.getpid())
        except OSError:
            return None

    def release_except(self, used: set[Binary]) -> list[Binary]:
        """Closes the others, so that their file systems can be unmounted."""
        unused = set(self.by_id.values()) - used - {self._vdso}
        for binary in unused:
            binary.close()
            del self.by_id[binary.id]
        self._by_inode = {key: b for key, b in self._by_inode.items() if b not in unused}
        self._by_identity = {key: b for key, b in self._by_identity.items() if b not in unused}
        return list(unused)

    def _adopt(self, fd: int, path: str, tid: int) -> Binary | None:
        known = self._by_identity.get(Identity.of(fd))
        if known or not _is_elf(fd):
            os.close(fd)
            return known
        return self._add(Binary(next(self.module_ids), path, fd, _open_root(tid)))

    def _add(self, binary: Binary) -> Binary:
        self.by_id[binary.id] = binary
        if binary.identity:
            self._by_identity[binary.identity] = binary
        return binary


def _is_elf(fd: int) -> bool:
    try:
        return os.pread(fd, 4, 0) == b"\x7fELF"
    except OSError:
        return False


def _open_root(tid: int) -> int | None:
    try:
        return os.open(f"/proc/{tid}/root", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None


def _open_mapped(mapped: Mapped, path: str) -> int | None:
    """By now the address or the path may lead to another file, so the inode is checked."""
    for fd in _candidates(mapped, path):
        # Devices are not compared: stat reports other ones for overlayfs and btrfs.
        if os.fstat(fd).st_ino & 0xFFFFFFFF == mapped.inode & 0xFFFFFFFF:
            return fd
        os.close(fd)
    return None


def _candidates(mapped: Mapped, path: str) -> Iterator[int]:
    with contextlib.suppress(OSError):
        yield open_regular(f"/proc/{mapped.tid}/map_files/{mapped.start:x}-{mapped.end:x}")
    if (root := _open_root(mapped.tid)) is not None:
        try:
            with contextlib.suppress(OSError):
                yield open_regular(path, root)
        finally:
            os.close(root)
    # The process is gone, and with it its view of the files. Ours counts if the device is right.
    with contextlib.suppress(OSError):
        if os.stat(path).st_dev == mapped.device:
            yield open_regular(path)


def _copy_vdso() -> int | None:
    """Every 64-bit process has the same vDSO, so ours is read and no target's."""
    for mapped in procfs.executable_mappings(os.getpid(), os.getpid(), 0):
        if mapped.path == VDSO:
            copy = os.memfd_create("vdso")
            with open("/proc/self/mem", "rb", buffering=0) as memory:
                os.write(copy, os.pread(memory.fileno(), mapped.end - mapped.start, mapped.start))
            return copy
    return None
