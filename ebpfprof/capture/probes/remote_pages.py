"""Has the pages of remote files in memory before the kernel sets breakpoints in them.

It would otherwise wait for the file's server while it holds a lock that every fork needs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.probes.attachment import Batch
from ebpfprof.capture.probes.probe import CannotProbe
from ebpfprof.capture.process.binaries import Binary

_Pages = dict[Binary, set[int]]
_threads = ThreadPoolExecutor(8, "remote pages")


class RemotePages:
    def __init__(self, on_answer: Callable[[], None]) -> None:
        """`on_answer` is called on any thread."""
        self._on_answer = on_answer
        self._asked: tuple[_Pages, Future[None]] | None = None

    def ready(self, wanted: Iterable[Batch]) -> bool:
        """Ask until it is true, and then attach at once. Raises CannotProbe."""
        pages: _Pages = defaultdict(set)
        for batch in wanted:
            for probe in batch if batch[0].binary.copy else ():
                offsets = filter(None, (probe.site.offset, probe.site.semaphore))
                pages[probe.binary].update(offset // PAGE_SIZE for offset in offsets)
        if not pages:
            self._asked = None
            return True
        if not self._asked or self._asked[0] != pages:
            self._asked = pages, _threads.submit(_bring_in, pages)
            self._asked[1].add_done_callback(lambda _: self._on_answer())
        if not (answer := self._asked[1]).done():
            return False
        self._asked = None
        answer.result()
        return True


def _bring_in(pages: _Pages) -> None:
    for binary, numbers in pages.items():
        if (copy := binary.copy) and (problem := copy.bring_in(numbers)):
            raise CannotProbe(f"{binary.name} cannot be read, because {problem}")
