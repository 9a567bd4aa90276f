"""The files that targets execute, held open and told apart by identity, never by path."""

import contextlib
import ctypes
import itertools
import os
import resource
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.sideband import Mapped
from ebpfprof.capture.process import procfs
from ebpfprof.common.files import (
    ELF_MAGIC,
    Identity,
    MappedFile,
    cached_status,
    open_mapped,
    open_regular,
)
from ebpfprof.common.remote.copies import NO_ANSWER, LocalCopy
from ebpfprof.common.remote.mounts import is_remote, leads_to_remote
from ebpfprof.worker.client import descriptors
from ebpfprof.worker.jobs.tables import BinaryInfo

VDSO = "[vdso]"
FIRST_MODULE_ID = 0x100
"""Lower ids would make frames that look like plain addresses: see bpf/include/records.h."""
CROWDED_OUT = "the profiler may open no more files"
_DELETED = " (deleted)"
_SPARE_DESCRIPTORS = 256
"""Left for probes, debug files and the rest of the profiler."""


@dataclass(eq=False)
class Binary:
    id: int
    """Its module id in frames and in the recording."""
    path: str
    fd: int | None
    root: int | None = None
    """The root folder of a process that maps it, while debug files may have to be looked for."""
    description: BinaryInfo | None = None
    debug_files: list[int] = field(default_factory=list)
    problem: str | None = None
    """Why it has no unwind table, or no further names."""
    has_table: bool = False
    ready: bool = False
    """Its table is in the kernel, or never will be."""
    copy: LocalCopy | None = None
    """If the file is remote. `fd` is then the copy's, which the worker waits for."""

    def __post_init__(self) -> None:
        self._identity = None if self.fd is None else Identity.of(self.fd)
        self._contents = self._fingerprint()
        if self.fd is not None:
            descriptors.share(self.fd)

    @property
    def identity(self) -> Identity | None:
        return self.copy.identity if self.copy else self._identity

    @property
    def original(self) -> int | None:
        """A descriptor of the file that targets map, for probes. It may not be readable."""
        return self.copy.handle if self.copy else self.fd

    @property
    def timed_out(self) -> bool:
        """Its file system did not answer. The next process to map it gets another attempt."""
        return self.copy is not None and self.copy.problem == NO_ANSWER

    @property
    def unchanged(self) -> bool:
        """While we hold a file its inode is not reused, so the number still stands for it."""
        if self.copy is None:
            return self.fd is not None and Identity.of(self.fd) == self.identity
        if self.copy.handle is None:
            return self.copy.arriving
        with contextlib.suppress(OSError):
            return cached_status(self.copy.handle).identity == self.identity
        return False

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
        return self._fingerprint() != self._contents

    def forget_root(self) -> None:
        if self.root is not None:
            descriptors.release(self.root)
            self.root = None

    def close(self) -> None:
        self.forget_root()
        if self.copy:
            self.copy.close()
        for fd in self.files:
            descriptors.release(fd)
        self.fd, self.debug_files = None, []

    def _fingerprint(self) -> tuple[int, int] | None:
        """Not the modification time, which `touch` changes. The first page has the build id."""
        if self.fd is None or self.copy:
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
        self._latest: Binary | None = None
        self.crowded_out: list[str] = []
        """The paths of files that were not kept, for want of descriptors. The reader clears it."""
        own = procfs.executable_mappings(os.getpid(), os.getpid(), 0)
        self.own_vdso = next((mapped for mapped in own if mapped.path == VDSO), None)
        """Every 64-bit process has the same vDSO, so ours is read and no target's."""
        self.vdso = self._add(VDSO, _copy_memory(self.own_vdso) if self.own_vdso else None)

    def for_mapping(self, mapped: Mapped) -> Binary | None:
        """The mapping's file, or None for code that is not in an ELF file."""
        if mapped.path == VDSO:
            return self.vdso
        if not mapped.inode:
            return None
        inode = (mapped.device, mapped.inode)
        known = self._by_inode.get(inode)
        if known and known.unchanged and not known.timed_out:
            return known
        path = mapped.path.removesuffix(_DELETED)
        link = f"/proc/{mapped.tid}/map_files/{mapped.start:x}-{mapped.end:x}"
        file, root = MappedFile(link, path, *inode), _open_root(mapped.tid)
        try:
            copy = _copy(file, root) if (remote := is_remote(mapped.device, mapped.tid)) else None
            fd = None if remote else open_mapped(file, root)
        finally:
            if root is not None:
                os.close(root)
        if copy and copy.problem and known and known.path == path:
            copy.discard()
            binary = known if copy.is_elf else None
        elif copy:
            binary = self._adopt_copy(copy, path, mapped.tid)
        elif fd is not None:
            binary = self._adopt(fd, path, mapped.tid)
        elif known and known.path == path and not known.overwritten:
            binary = known
        else:
            binary = self._add(path, None)
        if binary:
            self._by_inode[inode] = binary
        return binary

    def at_path(self, path: str) -> Binary | None:
        """A file that a target is expected to map."""
        try:
            if not leads_to_remote(path):
                return self._adopt(open_regular(path), os.path.realpath(path), os.getpid())
            if (copy := LocalCopy(str(Path(path).absolute()))).handle is None:
                copy.discard()
                return None
            return self._adopt_copy(copy, os.readlink(f"/proc/self/fd/{copy.handle}"), os.getpid())
        except OSError:
            return None

    def release_except(self, used: set[Binary]) -> list[Binary]:
        """Closes the others, so that their file systems can be unmounted."""
        unused = set(self.by_id.values()) - used - {self.vdso}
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
        if fd >= resource.getrlimit(resource.RLIMIT_NOFILE)[0] - _SPARE_DESCRIPTORS:
            os.close(fd)
            self.crowded_out.append(path)
            return self._add(path, None, problem=CROWDED_OUT)
        return self._add(path, fd, self._hold_root(tid))

    def _adopt_copy(self, copy: LocalCopy, path: str, tid: int) -> Binary | None:
        known = self._by_identity.get(copy.identity) if copy.identity else None
        if (known and not known.timed_out) or not copy.is_elf:
            copy.discard()
            return known
        return self._add(path, copy.fd, self._hold_root(tid), copy=copy)

    def _hold_root(self, tid: int) -> int | None:
        """A process's files come in a row, and share one descriptor of its root folder."""
        if (root := _open_root(tid)) is None:
            return None
        latest = self._latest
        if latest and latest.root is not None and _folder_id(latest.root) == _folder_id(root):
            os.close(root)
            return descriptors.hold(latest.root)
        return descriptors.share(root)

    def _add(self, path: str, fd: int | None, root: int | None = None, **fields: Any) -> Binary:
        binary = Binary(next(self.module_ids), path, fd, root, **fields)
        self.by_id[binary.id] = self._latest = binary
        if binary.identity:
            self._by_identity[binary.identity] = binary
        return binary


def _copy(file: MappedFile, root: int | None) -> LocalCopy | None:
    try:
        return LocalCopy(file, root)
    except OSError:
        return None


def _is_elf(fd: int) -> bool:
    try:
        return os.pread(fd, len(ELF_MAGIC), 0) == ELF_MAGIC
    except OSError:
        return False


def _open_root(tid: int) -> int | None:
    try:
        return os.open(f"/proc/{tid}/root", os.O_PATH | os.O_DIRECTORY)
    except OSError:
        return None


def _folder_id(folder: int) -> str:
    """Tells a folder from itself in another mount namespace, with no request to its file system."""
    with open(f"/proc/self/fdinfo/{folder}") as info:
        return info.read()


def _copy_memory(mapped: Mapped) -> int:
    copy = os.memfd_create("vdso")
    os.write(copy, ctypes.string_at(mapped.start, mapped.end - mapped.start))
    return copy
