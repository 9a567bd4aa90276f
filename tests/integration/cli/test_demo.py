import contextlib
import os
import re
import select
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests import bookshop, needs
from tests.integration.kernel import unfit
from tests.profiling import EBPFPROF

SOMEBODY = 61234


@pytest.fixture
def home():
    """A folder of somebody's."""
    needs.root()
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        os.chown(folder, SOMEBODY, SOMEBODY)
        yield Path(folder)


@contextlib.contextmanager
def demo(home, *flags, prefix=()):
    """As somebody's `sudo ebpfprof demo`. Yields it, its first line and its program's PID."""
    environment = {**os.environ, "SUDO_UID": str(SOMEBODY), "SUDO_GID": str(SOMEBODY)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    command = [*prefix, *EBPFPROF, "demo", *flags]
    with subprocess.Popen(command, cwd=home, env=environment, umask=0o077, **pipes) as process:
        try:
            banner = next(line for line in process.stderr if line.startswith("Profiling"))
            yield process, banner, int(re.search(r"bookshop (\d+)", banner)[1])
        finally:
            process.kill()
            process.communicate()  # until the server process has closed the recording


def test_a_signal_ends_it_with_a_report_and_a_recording(home):
    with demo(home, "--hz", "499") as (process, banner, pid):
        bookshop.wait_for_cpu(pid, seconds=1)
        program = Path(f"/proc/{pid}/exe").readlink()
        assert os.stat(f"/proc/{pid}").st_uid == SOMEBODY
        process.send_signal(signal.SIGTERM)
        report, _ = process.communicate()
    assert process.returncode == 0
    assert "http://127.0.0.1:" in banner
    assert "edit_distance" in report
    assert not program.parent.exists()
    (recording,) = home.iterdir()
    bookshop.check_recording(EBPFPROF, recording, samples=300)


def test_the_program_ends_with_the_duration_even_where_tmp_is_noexec(home):
    # The checkout and its environment may themselves be under /tmp.
    ours = "; ".join(f"mount --bind {path} {path}" for path in (needs.REPOSITORY, sys.prefix))
    noexec = unfit.after(f"{ours}; mount --rbind /tmp /tmp; mount -o remount,bind,noexec /tmp")
    with demo(home, "-d", "0.3", "--no-web", prefix=noexec) as (process, _, pid):
        _, errors = process.communicate()
    assert process.returncode == 0, errors
    assert not Path(f"/proc/{pid}").exists()


def test_the_program_does_not_outlive_a_killed_profiler(home):
    with demo(home, "--no-web") as (process, _, pid):
        bookshop.wait_for_cpu(pid, seconds=0.1)
        program, exited = Path(f"/proc/{pid}/exe").readlink(), os.pidfd_open(pid)
        process.kill()
        ended = select.select([exited], [], [], 60)[0]
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(exited, signal.SIGKILL)
        os.close(exited)
        program.unlink()
        program.parent.rmdir()
    assert ended


def test_without_root_it_says_so():
    result = subprocess.run([*unfit.as_nobody(), *EBPFPROF, "demo"], capture_output=True, text=True)
    assert result.stderr == "ebpfprof: Profiling needs root.\nRun the same command with sudo.\n"
    assert result.returncode == 1
