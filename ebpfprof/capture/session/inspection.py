"""Takes snapshots of running processes now, with no probe and no recording."""

import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ebpfprof.capture.process import procfs, snapshots
from ebpfprof.capture.process.binaries import Binaries, Binary
from ebpfprof.common.errors import UserError
from ebpfprof.common.snapshots import Snapshot
from ebpfprof.worker.client import Worker, descriptors
from ebpfprof.worker.client.debug_files import open_debug_files
from ebpfprof.worker.job import Failure
from ebpfprof.worker.jobs.tables import DescribeBinary


class Inspected(NamedTuple):
    pid: int
    name: str
    snapshot: Snapshot


def inspect(pids: Sequence[int]) -> Iterator[Inspected]:
    """Call it before any thread starts."""
    for pid in pids:
        procfs.require_profilable(pid)
    descriptors.raise_limit()
    with snapshots.snapshot_worker(fork=True) as worker:
        binaries = Binaries()
        for pid in dict.fromkeys(pids):
            yield Inspected(pid, procfs.thread_name(pid), _snapshot(pid, binaries, worker))


def described_binaries(
    pid: int, tid: int, binaries: Binaries, worker: Worker
) -> dict[tuple[int, int], Binary]:
    """With their debug files."""
    mapped = snapshots.mapped_binaries(pid, tid, binaries)
    for binary in (binary for binary in mapped.values() if not binary.description):
        if not isinstance(found := worker.call(DescribeBinary(), binary.files), Failure):
            binary.description, ids = found, (found.build_id, found.debug_link)
            binary.debug_files = open_debug_files(binary.root, binary.path, *ids)
    return mapped


def _snapshot(pid: int, binaries: Binaries, worker: Worker) -> Snapshot:
    """A second one is taken if the first has blocks that may be lost."""
    tid = next(iter(procfs.live_threads(pid)), pid)
    mapped, snapshot = described_binaries(pid, tid, binaries, worker), None
    for _ in range(2):
        try:
            with snapshots.snapshot_job(pid, tid, pid, mapped) as (job, files):
                taken = worker.call(job, files)
        except PermissionError as error:
            remedy = "Run it with sudo." if os.geteuid() else "Root needs CAP_SYS_PTRACE for that."
            raise UserError(f"The memory of process {pid} may not be read.", remedy) from error
        except OSError as error:
            if snapshot:
                break
            raise UserError(f"Process {pid} has exited.", "Name one that is running.") from error
        if taken is None or isinstance(taken, Failure):
            why = taken.reason if taken else "the process exited or called exec meanwhile"
            return snapshot or snapshots.unread(job.rss, why)
        snapshot = taken.snapshot
        if not snapshot.awaits_second:
            break
    assert snapshot is not None
    return snapshot
