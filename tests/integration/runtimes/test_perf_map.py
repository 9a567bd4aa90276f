"""Perf maps that grow, reuse addresses, or are not what they seem."""

import os
import time
from pathlib import Path

import pytest

from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.perf_map_file import PerfMapFile, Untrusted
from tests import needs, profiling


@pytest.fixture
def place():
    """Where the map of a process of ours belongs, and what opens it."""
    with profiling.started(["sleep", "60"]) as process:
        path = Path(f"/tmp/perf-{process.pid}.map")
        path.unlink(missing_ok=True)
        file = PerfMapFile(Image(1, process.pid, "sleep", time.monotonic_ns(), read_at=1))
        yield path, file
        file.close()
        path.unlink(missing_ok=True)


def test_a_map_that_an_earlier_process_left_is_ignored(place):
    path, file = place
    assert file.open() is None
    path.write_text("1000 10 f\n")
    os.close(file.open())
    os.utime(path, (time.time() - 60,) * 2)
    assert file.open() is None


@pytest.mark.parametrize("trick", ["symlink", "hard link", "fifo", "owner", "writable"])
def test_a_planted_map_is_refused(place, trick, request):
    path, file = place
    other = path.with_suffix(".other")
    other.write_text("1000 10 secret\n")
    request.addfinalizer(other.unlink)
    if trick == "symlink":
        path.symlink_to(other.name)
    elif trick == "hard link":
        path.hardlink_to(other)
    elif trick == "fifo":
        os.mkfifo(path)
    elif trick == "owner":
        needs.root()
        path.touch()
        os.chown(path, 4242, 4242)
    else:
        path.touch()
        path.chmod(0o666)
    with pytest.raises(Untrusted):
        file.open()
