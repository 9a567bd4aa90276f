"""The two ways to start the worker process."""

import os
import signal
import sys
import time
import traceback
from pathlib import Path

import msgspec

from ebpfprof.worker.job import Settings

_INHERITED = (
    *("DEBUGINFOD_URLS", "DEBUGINFOD_TIMEOUT", "DEBUGINFOD_MAXSIZE", "DEBUGINFOD_MAXTIME"),
    *("http_proxy", "https_proxy", "no_proxy", "HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "LD_LIBRARY_PATH", "EBPFPROF_DEBUG"),
)


class Child:
    def __init__(self, pid: int) -> None:
        self.pid = pid
        self._status: int | None = None

    def poll(self) -> int | None:
        if self._status is None:
            pid, status = os.waitpid(self.pid, os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status

    def wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.poll() is None and time.monotonic() < deadline:
            time.sleep(0.002)

    def kill(self) -> None:
        if self.poll() is None:
            os.kill(self.pid, signal.SIGKILL)


def execute(settings: Settings) -> Child:
    """A fresh interpreter, which knows nothing of what this process has seen."""
    script = Path(__file__).parent.with_name("launch.py")
    # `-I` would not look for our dependencies in the user's site or PYTHONPATH.
    libraries = Path(msgspec.__file__).parent.parent
    command = [
        sys.executable,
        "-I",
        str(script),
        msgspec.json.encode(settings).decode(),
        str(libraries),
    ]
    kept = [(os.POSIX_SPAWN_DUP2, lane, lane) for lane in settings.lanes]
    return Child(
        os.posix_spawn(command[0], command, _environment(), file_actions=kept, setsid=True)
    )


def fork(settings: Settings) -> Child:
    """Shares the imports of this process, which saves a fifth of a second and some 12 MB.

    Only for a process that has no threads and has read nothing secret yet.
    """
    if pid := os.fork():
        return Child(pid)
    try:
        os.setsid()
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
