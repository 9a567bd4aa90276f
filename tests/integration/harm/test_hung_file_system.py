"""A target with a library on a file system whose server stops answering."""

import os
import shutil
import signal
import subprocess
import time

import pytest

from tests import fuse, profiling
from tests.bookshop import wait_for_cpu
from tests.integration.harm import ROUNDS
from tests.vm.traces import changed_code

FLAGS = ["--no-web"]


@pytest.fixture
def mount(build, tmp_path):
    (source := tmp_path / "source").mkdir()
    shutil.copy(build("remote_library.c", "-shared", "-fPIC"), source / "libfar.so")
    with fuse.mounted(source, tmp_path / "far") as mount:
        yield mount


@pytest.fixture
def target(build, mount):
    command = [build("remote_user.c"), mount.point / "libfar.so"]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        echo(target, "s")
        yield target


def echo(target, byte):
    print(byte, end="", file=target.stdin, flush=True)
    assert target.stdout.read(1) == byte


def ends_as_alone(target):
    echo(target, "s")
    target.stdin.close()
    return target.wait() == 0


def wait_for_notice(path, text):
    deadline = time.monotonic() + 100
    while not any(text in notice for notice in profiling.Profile(path).report["notices"]):
        assert time.monotonic() < deadline
        time.sleep(0.5)


@pytest.mark.parametrize("_", range(ROUNDS))
def test_attaching_to_it_profiles_the_rest_and_says_what_is_missing(mount, target, tmp_path, _):
    with mount.hung():
        with profiling.attached(tmp_path / "out", target.pid, flags=FLAGS) as profile:
            wait_for_cpu(target.pid, 0.3)
            echo(target, ".")
        assert profile.share("main", "own_work") > 0.5
        (notice,) = (n for n in profile.report["notices"] if "no names, unwind tables" in n)
    assert "libfar.so, because its file system does not answer" in notice
    assert ends_as_alone(target)


@pytest.mark.parametrize("_", range(ROUNDS))
def test_a_hang_between_two_windows_holds_up_no_fork(mount, target, tmp_path, _):
    """Ctrl-Z takes the probes out, and opening the file takes its pages out of the page cache."""
    path = tmp_path / "out"
    # The kernel does not stop a process whose group is orphaned, as ours may be.
    with profiling.attached(path, target.pid, flags=FLAGS, process_group=0) as profile:
        echo(target, "s")
        profile.process.send_signal(signal.SIGTSTP)
        os.waitpid(profile.process.pid, os.WUNTRACED)
        (mount.point / "libfar.so").open().close()
        with mount.hung():
            profile.process.send_signal(signal.SIGCONT)
            wait_for_notice(path, "The pools probes on process")
            echo(target, ".")
            profile.process.send_signal(signal.SIGINT)
            profile.process.wait()
    assert profile.under("main", "serve", "grind")
    assert ends_as_alone(target)


@pytest.mark.parametrize("_", range(ROUNDS))
def test_probes_that_are_armed_can_still_be_removed(mount, target, tmp_path, _):
    flags = [*FLAGS, "--calls", "grind"]
    with profiling.attached(tmp_path / "out", target.pid, flags=flags) as profile:
        echo(target, "s")
        (mount.point / "libfar.so").open().close()
        with mount.hung():
            profile.process.send_signal(signal.SIGINT)
            profile.process.wait()
    assert [row["calls"] for row in profile.report["calls"]] == [100]
    assert not changed_code(target.pid) and ends_as_alone(target)
