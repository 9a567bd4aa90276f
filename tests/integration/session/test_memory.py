"""The descriptor through which the worker reads a JVM's code cache."""

import os
import subprocess
import time

import pytest

from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.capture.process.memory import open_memory
from ebpfprof.capture.process.space import Mapping
from ebpfprof.common.units import SECOND
from tests import profiling


@pytest.fixture
def shell():
    """A process that execs when it gets a line, its image, and its program's mapping."""
    command = ["sh", "-c", "echo; read line; exec cat"]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        code = procfs.executable_mappings(target.pid, target.pid, 0)[0]
        image = Image(1, target.pid, "sh", time.monotonic_ns())
        yield target, image, Mapping(code.start, code.end, code.start - code.offset, None)


def test_it_is_read_only_and_reads_nothing_after_an_exec(shell):
    target, image, landmark = shell
    with open(open_memory(image, landmark), "rb", buffering=0) as memory:
        assert os.pread(memory.fileno(), 4, landmark.origin) == b"\x7fELF"
        with pytest.raises(OSError, match="Bad file descriptor"):
            os.pwrite(memory.fileno(), b"\x7f", landmark.origin)
        print("exec\nechoed", file=target.stdin, flush=True)
        target.stdout.readline()
        assert os.pread(memory.fileno(), 4, landmark.origin) == b""


def test_another_program_in_the_same_process_is_refused(shell):
    _, image, landmark = shell
    assert open_memory(image, landmark._replace(origin=landmark.origin + 1)) is None


def test_a_later_process_with_the_same_pid_is_refused(shell):
    _, image, landmark = shell
    image.start -= procfs.age_nanoseconds(image.pid) + SECOND
    assert open_memory(image, landmark) is None
