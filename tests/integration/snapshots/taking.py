"""Takes snapshots of the tests' own processes."""

import contextlib
import json
import subprocess

from ebpfprof.capture.process import snapshots
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.session.inspection import described_binaries
from ebpfprof.worker.client import Worker
from tests import needs, profiling

PROGRAMS = needs.REPOSITORY / "tests/programs/snapshots"


@contextlib.contextmanager
def ready(command, **how):
    """A process that has printed its first line, which is in `first_line`."""
    with profiling.started(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **how
    ) as process:
        process.first_line = process.stdout.readline()
        assert process.first_line, f"it exited with {process.wait()}"
        yield process


def memory(pid):
    """What `ebpfprof memory --json` says."""
    needs.root()
    (found,) = json.loads(profiling.ebpfprof("memory", pid, "--json").stdout)["memory"]
    assert sum(found["parts"].values()) == found["rss_bytes"]
    return found


def holder(found, path):
    """The node of the holders' tree that has this path."""
    waiting = list(found["holder_tree"])
    for node in waiting:
        if node["held_by"] == path:
            return node
        waiting += node["below"]
    raise AssertionError(f"no {path} among {[node['held_by'] for node in waiting[:40]]}")


@contextlib.contextmanager
def in_process(pid):
    """Yields a job and its files, to be run here: `job.run(files)` or `open_target(job, files)`."""
    needs.root()
    binaries = Binaries()
    with Worker(on_demand=True) as worker:
        mapped = described_binaries(pid, pid, binaries, worker)
    try:
        with snapshots.snapshot_job(pid, pid, pid, mapped) as job_and_files:
            yield job_and_files
    finally:
        binaries.release_except(set())
        binaries.vdso.close()
