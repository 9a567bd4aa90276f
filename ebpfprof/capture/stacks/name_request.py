"""Has the worker name some addresses of a binary, and opens the split DWARF that it asks for.

Only the debug info tells where those files are, and the worker may not be allowed to open them.
"""

import os
from collections.abc import Callable, Sequence

from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.sink import as_text
from ebpfprof.common.arrays import U64
from ebpfprof.worker.client import Worker
from ebpfprof.worker.client.debug_files import open_split_files
from ebpfprof.worker.job import MAX_FILES, Failure
from ebpfprof.worker.jobs.symbolize import SplitUnit, SymbolizeAddresses, Symbolized

_UNITS_AT_ONCE = 10
"""Each may have a file in the target's container and one on the host."""


class NameRequest:
    def __init__(
        self,
        worker: Worker,
        binary: Binary,
        addresses: U64,
        done: Callable[[Symbolized | Failure], None],
    ) -> None:
        self._worker, self._binary, self._addresses, self._done = worker, binary, addresses, done
        self._offered: set[SplitUnit] = set()

    def submit(self, units: Sequence[SplitUnit] = ()) -> None:
        binary, files = self._binary, self._binary.files
        room = MAX_FILES - len(files)
        split = open_split_files(binary.root, binary.path, units, room) if units else []
        job = SymbolizeAddresses(
            as_text(binary.name), self._addresses, offered=tuple(units), offered_files=len(split)
        )
        self._offered.update(units)
        self._worker.submit(job, [*files, *split], self._answered)
        for descriptor in split:
            os.close(descriptor)

    def _answered(self, reply: Symbolized | Failure) -> None:
        wanted = [] if isinstance(reply, Failure) or self._binary.fd is None else reply.wanted
        # A unit is wanted a second time only if the worker has been replaced.
        if units := [unit for unit in wanted if unit not in self._offered]:
            self.submit(units[:_UNITS_AT_ONCE])
        else:
            self._done(reply)
