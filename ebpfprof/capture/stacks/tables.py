"""Brings each binary's unwind table from the cache or the worker into the kernel."""

import heapq
from collections.abc import Collection
from functools import partial

from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.binaries import VDSO, Binary
from ebpfprof.capture.stacks.pages import to_pages
from ebpfprof.common.unwind_rules import UnwindTable
from ebpfprof.worker.client import Worker
from ebpfprof.worker.client.debug_files import open_debug_files
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.tables import BinaryInfo, BuildTable, DescribeBinary

_SHORT_QUEUE = 64
_SMALL_BYTES = 1 << 20
_LARGE_BYTES = 32 << 20
_GONE = "its process or its file was gone before it could be opened"


class Tables:
    def __init__(self, core: BpfObject, worker: Worker) -> None:
        self._pages = core.maps["tables"]
        self._first_rule_page = core.types.enum("table_pages")["FIRST_RULE_PAGE"]
        self._worker = worker
        self._page_numbers: dict[Binary, list[int]] = {}
        self._newly_ready: list[Binary] = []
        self.loading: set[Binary] = set()
        self._undescribed: set[Binary] = set()
        self._unbuilt: dict[int, Binary] = {}
        self._by_size: list[tuple[int, int]] = []
        """A heap of sizes and ids, some of which have been built out of turn."""
        self._large: set[Binary] = set()
        self._awaited: list[Binary] = []
        self._building = False

    def request(self, binary: Binary) -> None:
        if binary.ready or binary in self.loading:
            return
        self.loading.add(binary)
        if binary.fd is None:
            self._finish(binary, binary.problem or _GONE)
        else:
            self._undescribed.add(binary)
            self._describe(binary)

    @property
    def slow(self) -> bool:
        """A table that takes a good part of a second has yet to be built."""
        return bool(self._large)

    def build_next(self, awaited: Collection[Binary]) -> None:
        """One at a time, so that a large library that nobody runs holds up no sample for long."""
        self._awaited = sorted(awaited, key=_size)
        for binary in self._undescribed.intersection(awaited):
            # Its first request may lie behind thousands.
            self._undescribed.remove(binary)
            self._describe(binary, first=True)
        self._build_next(small_only=False)

    def take_newly_ready(self) -> list[Binary]:
        ready, self._newly_ready = self._newly_ready, []
        return ready

    def evict(self, binary: Binary) -> None:
        for number in self._page_numbers.pop(binary, ()):
            self._pages.delete((binary.id, number))

    def _describe(self, binary: Binary, first: bool = False) -> None:
        self._worker.submit(
            DescribeBinary(), binary.files[:1], partial(self._described, binary), first
        )

    def _described(self, binary: Binary, reply: BinaryInfo | Failure) -> None:
        self._undescribed.discard(binary)
        if binary.description or binary.ready:
            return
        if isinstance(reply, Failure):
            self._finish(binary, reply.reason)
            return
        binary.description = reply
        path = "" if binary.path == VDSO else binary.path
        binary.debug_files = open_debug_files(binary.root, path, reply.build_id, reply.debug_link)
        if not binary.overwritten and (cached := self._worker.cached(BuildTable(), binary.files)):
            self._load(binary, cached)
        else:
            self._unbuilt[binary.id] = binary
            heapq.heappush(self._by_size, (_size(binary), binary.id))
            if _size(binary) > _LARGE_BYTES:
                self._large.add(binary)

    def _build_next(self, small_only: bool) -> None:
        if self._building or not self._unbuilt:
            return
        awaited = next((b for b in self._awaited if b.id in self._unbuilt), None)
        while self._by_size[0][1] not in self._unbuilt:
            heapq.heappop(self._by_size)
        binary = awaited or self._unbuilt[self._by_size[0][1]]
        if small_only and _size(binary) > _SMALL_BYTES:
            return
        del self._unbuilt[binary.id]
        self._large.discard(binary)
        self._building = True
        # While it waited in a long queue, so would every table that a sample comes to need.
        first = awaited is not None or self._worker.backlog > _SHORT_QUEUE
        self._worker.submit(BuildTable(), binary.files, partial(self._built, binary), first)

    def _built(self, binary: Binary, reply: UnwindTable | Failure) -> None:
        self._building = False
        if isinstance(reply, Failure):
            self._finish(binary, reply.reason)
        elif binary.overwritten:
            self._finish(binary, "it was overwritten while it was being read")
        else:
            self._load(binary, reply)
        # Before a larger one, the walks that have waited for this one say what they need next.
        self._build_next(small_only=True)

    def _load(self, binary: Binary, table: UnwindTable) -> None:
        numbers = self._page_numbers[binary] = []
        try:
            for number, page in to_pages(table, self._pages.value, self._first_rule_page):
                self._pages.put((binary.id, number), page)
                numbers.append(number)
        except (OSError, ValueError, OverflowError) as error:
            self.evict(binary)
            full = isinstance(error, OSError)
            self._finish(
                binary, "the kernel has no room for its unwind table" if full else str(error)
            )
        else:
            self._finish(binary, None)

    def _finish(self, binary: Binary, problem: str | None) -> None:
        binary.problem, binary.ready, binary.has_table = problem, True, problem is None
        if not (binary.debug_files or (binary.description and binary.description.may_be_split)):
            binary.forget_root()
        self.loading.discard(binary)
        self._newly_ready.append(binary)


def _size(binary: Binary) -> int:
    return binary.identity.size if binary.identity else 0
