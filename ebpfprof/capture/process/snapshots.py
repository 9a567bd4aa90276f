"""Opens what the worker needs to take a snapshot of a process, and starts such a worker."""

import itertools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.capture.kernel.release import read_setting
from ebpfprof.capture.kernel.sideband import Mapped
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.common import files
from ebpfprof.common.remote.mounts import is_remote
from ebpfprof.common.runtimes import any_runtime
from ebpfprof.common.snapshots import Parts, Snapshot
from ebpfprof.worker.client import Worker
from ebpfprof.worker.job import MAX_FILES
from ebpfprof.worker.jobs.snapshot import MappedFile, TakeSnapshot

_HEAP_FILES = any_runtime(lambda each: each.heap_files)
_PROC_FILES = "mem", "pagemap", "maps"
_LEAST_WORKER_BYTES = 160 << 20
"""Its libraries reserve most of this, and do not use it."""
_THREADS_SECONDS = 0.02


def snapshot_worker(fork: bool = False) -> Worker:
    """It may take half of the memory that the host and our cgroups have to spare."""
    limit = max(min(_spare_bytes()) // 2, _LEAST_WORKER_BYTES)
    return Worker(limit, fork=fork, on_demand=not fork, snapshots=True)


def _spare_bytes() -> Iterator[int]:
    available = read_setting("/proc/meminfo").partition("MemAvailable:")[2].split() or ["0"]
    yield int(available[0]) * 1024
    own = Path("/sys/fs/cgroup" + procfs.read(os.getpid(), "cgroup").partition("0::")[2].strip())
    for folder in (own, *own.parents):
        if (limit := read_setting(f"{folder}/memory.max").strip()).isdecimal():
            used = read_setting(f"{folder}/memory.stat").partition("anon ")[2].split() or ["0"]
            yield int(limit) - int(used[0])


def anonymous_bytes(tid: int) -> int:
    """Resident. 0 if the process has gone."""
    pages = procfs.read(tid, "statm").split()
    return (int(pages[1]) - int(pages[2])) * PAGE_SIZE if pages else 0


def resident_parts(tid: int) -> Parts | None:
    """All anonymous memory is under `other`. None if the process has gone."""
    status = procfs.status(tid)
    if "RssAnon" not in status:
        return None
    mapped, shared, other = (int(status[f"Rss{n}"][0]) * 1024 for n in ("File", "Shmem", "Anon"))
    return Parts(files=mapped, shared=shared, other=other)


def unread(rss: Parts, why: str) -> Snapshot:
    """What is known of a process whose memory could not be read."""
    total = rss.files + rss.shared + rss.other
    return Snapshot(total, rss, problems=[f"The heaps were not read: {why}."])


def mapped_binaries(pid: int, tid: int, binaries: Binaries) -> dict[tuple[int, int], Binary]:
    """By device and inode. The executable comes first, and then those with the most code."""
    code = procfs.stat(pid).code
    mappings = [mapped for mapped in procfs.executable_mappings(pid, tid, 0) if mapped.inode]
    mappings.sort(key=lambda m: (not m.start <= code.start < m.end, m.start - m.end))
    found = {(m.device, m.inode): binaries.for_mapping(m) for m in mappings}
    return {file: binary for file, binary in found.items() if binary and binary.fd is not None}


@contextmanager
def snapshot_job(
    pid: int, tid: int, series: int, binaries: dict[tuple[int, int], Binary]
) -> Iterator[tuple[TakeSnapshot, list[int]]]:
    """The job and its files. Raises OSError if the process has gone or may not be read."""
    with ExitStack() as cleanup:
        descriptors = []
        for name in _PROC_FILES:
            descriptors.append(os.open(f"/proc/{pid}/task/{tid}/{name}", os.O_RDONLY))
            cleanup.callback(os.close, descriptors[-1])
        if (rss := resident_parts(tid)) is None:
            raise ProcessLookupError
        offered = []
        some = any(map(_HEAP_FILES.search, procfs.read(tid, "maps").splitlines()))
        mappings = procfs.mappings(pid, tid, 0) if some else []
        wanted = (each for each in mappings if _HEAP_FILES.search(each.path))
        for file, mapped in {(m.device, m.inode): m for m in wanted}.items():
            if (descriptor := _open_local(mapped)) is not None:
                cleanup.callback(os.close, descriptor)
                offered.append((MappedFile(file, 1, is_binary=False), [descriptor]))
        offered += [(MappedFile(f, len(b.files), True), b.files) for f, b in binaries.items()]
        job = TakeSnapshot(series, rss, [], _stack_pointers(pid))
        for described, own in offered:
            if own and len(descriptors) + len(own) <= MAX_FILES:
                job.files.append(described)
                descriptors += own
        yield job, descriptors


def _open_local(mapped: Mapped) -> int | None:
    if is_remote(mapped.device, mapped.tid):
        return None
    link = f"/proc/{mapped.tid}/map_files/{mapped.start:x}-{mapped.end:x}"
    return files.open_mapped(files.MappedFile(link, mapped.path, mapped.device, mapped.inode), None)


def _stack_pointers(pid: int) -> list[int]:
    """The kernel gives those of threads that are not running, before the pc."""
    deadline = time.monotonic() + _THREADS_SECONDS
    tids = itertools.takewhile(lambda _: time.monotonic() < deadline, procfs.live_threads(pid))
    lines = (procfs.read(pid, f"task/{tid}/syscall").split() for tid in tids)
    return [int(words[-2], 16) % (1 << 63) for words in lines if len(words) >= 3]
