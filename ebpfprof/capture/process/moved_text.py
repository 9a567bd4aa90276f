"""Which parts of a binary's code a process has replaced by a copy, where no uprobe fires."""

import os
import time

from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.units import SECOND
from ebpfprof.worker.jobs.movers import HUGE_PAGE

_RECHECK_NS = SECOND // 2


class MovedText:
    """The kernel does not report mremap, so /proc is asked."""

    def __init__(self, image: Image, binary: Binary, changed_at: int) -> None:
        """`changed_at` is when what has moved by now is taken to have done so."""
        self._binary = binary
        self._mappings = [m for m in image.space.mappings if m.binary is binary]
        self._links = {(m.start, m.end): binary.path for m in self._mappings}
        self._checked_at = time.monotonic_ns()
        self.offsets: list[range] = []
        """The moved parts, as offsets in the file."""
        self._update(image)
        self.changed_at = changed_at

    def check(self, image: Image, now: int) -> None:
        if now - self._checked_at >= _RECHECK_NS:
            self._checked_at, before = now, self.offsets
            self._update(image)
            if self.offsets != before:
                self.changed_at = now

    def _update(self, image: Image) -> None:
        """A look at a few links is much cheaper than the whole memory map."""
        tid = image.any_thread
        if all(_link(tid, *span) == path for span, path in self._links.items()):
            return
        self._links, offsets = {}, []
        for mapped in procfs.executable_mappings(image.pid, tid, 0):
            for own in self._mappings:
                if own.start < mapped.end and mapped.start < own.end:
                    self._links[mapped.start, mapped.end] = _link(tid, mapped.start, mapped.end)
                    if not self._is_own(mapped.inode):
                        offsets.append(_in_file(mapped.start, mapped.end, own.origin))
        if not self._links:  # It is between unmapping the original and mapping the copy, or gone.
            self._links = {(m.start, m.end): self._binary.path for m in self._mappings}
        else:
            self.offsets = offsets

    def _is_own(self, inode: int) -> bool:
        identity = self._binary.identity
        return identity is not None and (identity.inode ^ inode) & 0xFFFFFFFF == 0


def _link(tid: int, start: int, end: int) -> str:
    try:
        return os.readlink(f"/proc/{tid}/map_files/{start:x}-{end:x}")
    except OSError:
        return ""


def _in_file(start: int, end: int, origin: int) -> range:
    """After an exec the file may lie elsewhere, and other parts of it fill the huge pages."""
    margin = HUGE_PAGE if origin % HUGE_PAGE and not (start | end) % HUGE_PAGE else 0
    return range(start - origin - margin, end - origin + margin)
