"""The file's life: made, read while written, abandoned, damaged."""

import shutil
import subprocess
import sys

import pytest

from tests import needs, synthetic

KILLED = """
import os, pathlib, sys
from ebpfprof.recording.writer import Writer
from tests import synthetic
writer = Writer(pathlib.Path(sys.argv[1]))
for record in synthetic.records([("a", 1, 0.5), ("b", 2, 2.5)], finished=False):
    writer.write(record)
os.kill(os.getpid(), 9)
"""

FILLS_THE_DISK = """
import pathlib, sys
from ebpfprof.common.errors import UserError
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.writer import Writer
from tests import synthetic
path = pathlib.Path(sys.argv[1]) / "r"
writer = Writer(path)
try:
    for record in synthetic.records([(f"f{n}", 1, n) for n in range(500)]):
        writer.write(record)
except UserError as error:
    print(error.cause)
writer.close()
with Recording.open(path) as recording:
    print(recording.finished, recording.duration_ns // 10**9, len(synthetic.folded(path)))
"""


def with_private_mounts(shell, *arguments):
    needs.root()
    command = [needs.tool("unshare"), "--mount", "sh", "-ec", shell, "sh", *map(str, arguments)]
    done = subprocess.run(command, cwd=needs.REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("suffixes", "expected"),
    [
        (["", "-wal", "-shm"], "app;a 1\napp;b 2\n"),
        (["", "-wal"], "app;a 1\napp;b 2\n"),
        ([""], ""),
    ],
)
def test_a_killed_writers_file_opens_in_a_read_only_folder(tmp_path, suffixes, expected):
    killed = subprocess.run([sys.executable, "-c", KILLED, tmp_path / "r"], cwd=needs.REPOSITORY)
    assert killed.returncode == -9
    (folder := tmp_path / "copy").mkdir()
    for suffix in suffixes:
        shutil.copy(tmp_path / f"r{suffix}", folder)
    shell = 'mount --bind -o ro "$1" "$1"; "$2" -m ebpfprof export "$1/r"'
    assert with_private_mounts(shell, folder, sys.executable) == expected
    assert "unfinished" in synthetic.ebpfprof("report", tmp_path / "r")[1]


def test_a_full_disk_keeps_what_was_committed(tmp_path):
    shell = 'mount -t tmpfs -o size=600k none "$1"; "$2" -c "$3" "$1"'
    cause, state = with_private_mounts(shell, tmp_path, sys.executable, FILLS_THE_DISK).splitlines()
    assert cause.endswith("the disk is full.")
    finished, seconds, stacks = state.split()
    assert finished == "False"
    assert int(seconds) == int(stacks) > 0
