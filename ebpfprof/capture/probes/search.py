"""Runs one search for probe sites on each binary, once."""

import os
import weakref
from collections.abc import Callable, Iterable
from functools import partial

from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.worker.client import Worker
from ebpfprof.worker.client.debug_files import open_debug_files
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.sites import FindSites, Sites
from ebpfprof.worker.jobs.tables import BinaryInfo, DescribeBinary


class SiteSearch:
    def __init__(self, job: FindSites, worker: Worker, progressed: Callable[[], None]) -> None:
        self._job, self._worker, self._progressed = job, worker, progressed
        self._found: weakref.WeakKeyDictionary[Binary, Sites] = weakref.WeakKeyDictionary()
        self._pending: set[Binary] = set()
        self.failures: list[tuple[Binary, str]] = []

    def results(self, binaries: Iterable[Binary]) -> dict[Binary, Sites] | None:
        """None until all have been searched."""
        binaries = [b for b in binaries if b.fd is not None and b.path != VDSO]
        for binary in binaries:
            if binary not in self._found and binary not in self._pending:
                self._pending.add(binary)
                if binary.description:
                    self._described(binary, binary.description)
                else:
                    self._worker.submit(
                        DescribeBinary(), binary.files, partial(self._described, binary)
                    )
        if self._pending.intersection(binaries):
            return None
        return {binary: self._found[binary] for binary in binaries}

    def _described(self, binary: Binary, reply: BinaryInfo | Failure) -> None:
        if isinstance(reply, Failure) or binary.fd is None:
            self._finish(binary, Sites())
        elif binary.description:
            self._worker.submit(self._job, binary.files, partial(self._finish, binary))
        else:  # The unwinder has had no use for it yet.
            debug = open_debug_files(binary.root, binary.path, reply.build_id, reply.debug_link)
            self._worker.submit(self._job, [binary.fd, *debug], partial(self._finish, binary))
            for fd in debug:
                os.close(fd)

    def _finish(self, binary: Binary, reply: Sites | Failure) -> None:
        if isinstance(reply, Sites) and binary.fd is not None and binary.overwritten:
            # A breakpoint in the middle of an instruction would corrupt the program.
            reply = Failure("it was overwritten while it was being read")
        if isinstance(reply, Failure):
            self.failures.append((binary, reply.reason))
            reply = Sites()
        self._found[binary] = reply
        self._pending.discard(binary)
        self._progressed()
