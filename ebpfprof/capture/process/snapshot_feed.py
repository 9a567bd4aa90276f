"""Lets the collectors that know allocating stacks take part in snapshots."""

import numpy as np

from ebpfprof.capture.process.images import Image
from ebpfprof.common.arrays import I64
from ebpfprof.common.watchpoints import Inquiry
from ebpfprof.worker.jobs.snapshot import Placed, Taken


class SnapshotWatcher:
    """One snapshot is taken at a time. All methods run on the main loop."""

    def addresses(self, image: Image) -> I64:
        """Those whose holders the snapshot that begins now should find."""
        return np.zeros(0, np.int64)

    def sizes(self) -> I64 | int:
        """Of the blocks at the last `addresses`, if they are known."""
        return 0

    def inquiries(self, image: Image) -> list[Inquiry]:
        """For the snapshot that begins now. Only one watcher may have any."""
        return []

    def taken(
        self, image: Image, taken: Taken, placed: list[Placed | None], rising: list[int]
    ) -> None:
        """`placed` answers the last `addresses`. `rising` are the holders that have grown in the
        last snapshots, the fastest first."""


class SnapshotFeed:
    def __init__(self) -> None:
        self.watchers: list[SnapshotWatcher] = []
        self.worker_pid: int | None = None
