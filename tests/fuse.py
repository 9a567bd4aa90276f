"""A FUSE mount of the test's own, which can stop answering."""

import contextlib
import os
import signal
import subprocess
import threading
import time

from tests import needs, profiling

_RESCUE_SECONDS = 120


class Mount:
    def __init__(self, server, point):
        self._server, self.point = server, point

    @contextlib.contextmanager
    def hung(self):
        """Fails if the block ended only because the server was continued in the end."""
        rescued = threading.Event()

        def rescue():
            rescued.set()
            os.kill(self._server.pid, signal.SIGCONT)

        timer = threading.Timer(_RESCUE_SECONDS, rescue)
        timer.start()
        try:
            os.kill(self._server.pid, signal.SIGSTOP)
            os.waitpid(self._server.pid, os.WUNTRACED)
            yield
        finally:
            timer.cancel()
            os.kill(self._server.pid, signal.SIGCONT)
        assert not rescued.is_set(), "something waited for the file system"

    def unmount(self):
        """False while it is busy."""
        command = [needs.tool("umount"), self.point]
        return subprocess.run(command, capture_output=True, check=False).returncode == 0


@contextlib.contextmanager
def mounted(source, point):
    """The server ends with us, even after kill -9, and then nothing waits for it."""
    needs.root()
    needs.file("/dev/fuse")
    point.mkdir()
    command = ["setpriv", "--pdeathsig=KILL", needs.tool("bindfs"), "-f", source, point]
    try:
        with profiling.started(command) as server:
            while not os.path.ismount(point):
                assert server.poll() is None
                time.sleep(0.02)
            yield Mount(server, point)
    finally:
        subprocess.run(["umount", "--lazy", point], capture_output=True, check=False)
