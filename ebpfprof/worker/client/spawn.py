"""The two ways to start the worker process."""

import os
import signal
import subprocess
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn, Protocol

import msgspec

from ebpfprof.common.files import close_all_except
from ebpfprof.worker.job import Settings

_INHERITED = (
    *("DEBUGINFOD_URLS", "DEBUGINFOD_TIMEOUT", "DEBUGINFOD_MAXSIZE", "DEBUGINFOD_MAXTIME"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "LD_LIBRARY_PATH", "EBPFPROF_DEBUG"),
)


class Child(Protocol):
    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def wait(self, timeout: float) -> int: ...

    def kill(self) -> None: ...


def execute(settings: Settings) -> Child:
    """A fresh interpreter, which knows nothing of what this process has seen."""
    script = Path(__file__).parent.with_name("launch.py")
    # `-I` would not look for our dependencies in the user's site or PYTHONPATH.
    libraries = Path(msgspec.__file__).parent.parent
    return subprocess.Popen(
        [sys.executable, "-I", script, msgspec.json.encode(settings), libraries],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=None if os.environ.get("EBPFPROF_DEBUG") else subprocess.DEVNULL,
        pass_fds=settings.lanes,
        cwd="/",
        env=_environment(),
        start_new_session=True,
    )


class Fork:
    """Shares the imports of this process, which saves a fifth of a second and some 12 MB.

    Only for a process that has no threads and has read nothing secret yet.
    """

    def __init__(self, settings: Settings) -> None:
        self._status: int | None = None
        self.pid = os.fork()
        if not self.pid:
            _become_worker(settings)

    def poll(self) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def wait(self, timeout: float) -> int:
        deadline = time.monotonic() + timeout
        while (status := self.poll()) is None:
            if time.monotonic() > deadline:
                raise subprocess.TimeoutExpired("worker", timeout)
            time.sleep(0.002)
        return status

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def _become_worker(settings: Settings) -> NoReturn:
    try:
        os.setsid()
        os.chdir("/")
        nothing = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1) if os.environ.get("EBPFPROF_DEBUG") else (0, 1, 2):
            os.dup2(nothing, stream)
        close_all_except(settings.lanes)
        environment = _environment()
        os.environ.clear()
        os.environ.update(environment)
        from ebpfprof.worker.main import main

        main(settings)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _environment() -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return inherited | {"OPENBLAS_NUM_THREADS": "1", "LC_ALL": "C.UTF-8"}
