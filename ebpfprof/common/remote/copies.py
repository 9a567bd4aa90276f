"""The profiler's end of a remote file: a local copy that fills up, and a handle for probes."""

import functools
import json
import os
import select
import socket
import subprocess
import sys
import threading
import time
import weakref
from collections.abc import Collection, Sequence

from ebpfprof.common.files import Identity, MappedFile
from ebpfprof.common.remote import agent

PATIENCE_SECONDS = 5.0
"""A file system that makes no progress for so long is taken to be hung."""
NO_ANSWER = "its file system does not answer"
_OPEN_SECONDS = 0.5
"""For so long the main loop waits for a file to be opened, unless another is late already."""
_START_SECONDS = 60
_FOLDERS = ("/var/tmp", "/tmp", "/dev/shm")

_arriving: set["LocalCopy"] = set()
_by_inode: "weakref.WeakValueDictionary[tuple[int, int], LocalCopy]" = weakref.WeakValueDictionary()


class LocalCopy:
    def __init__(self, place: str | MappedFile, root: int | None = None) -> None:
        """Raises OSError if we cannot even ask. `fd` is the caller's to close."""
        self.identity: Identity | None = None
        """The original's identity, once it is open."""
        self.handle: int | None = None
        """An O_PATH descriptor of the original. It can be closed without the server."""
        self.problem: str | None = None
        self._keeper: socket.socket | None = None
        self._asking = threading.Lock()
        words = [place] if isinstance(place, str) else place
        self.channel, self.fd = _ask_for_copy(["copy", *words], root)
        self._heard_at, self._inode = time.monotonic(), _inode_of(self.fd)
        _by_inode[self._inode] = self
        others_are_late = any(not copy.identity for copy in _arriving)
        _arriving.add(self)
        self._receive(0 if others_are_late else _OPEN_SECONDS)

    @property
    def arriving(self) -> bool:
        return self in _arriving

    @property
    def is_elf(self) -> bool:
        """True until the file is known to be something else."""
        return self.problem != agent.NOT_ELF

    def bring_in(self, pages: Collection[int]) -> str | None:
        """Puts pages of the original in the page cache, or says why not. It blocks."""
        with self._asking:
            try:
                if self.handle is None or self.problem:
                    return self.problem or NO_ANSWER
                self._keeper = self._keeper or _ask(["keep"], [self.fd, self.handle])
                self._keeper.settimeout(PATIENCE_SECONDS)
                self._keeper.send(json.dumps(list(pages)).encode())
                problem: str | None = json.loads(self._keeper.recv(agent.MOST_MESSAGE_BYTES))
            except (OSError, ValueError):
                if self._keeper:
                    self._keeper.close()
                self._keeper, problem = None, NO_ANSWER
            return problem

    def drop_handle(self) -> None:
        if self.handle is not None:
            os.close(self.handle)
            self.handle = None

    def close(self) -> None:
        """Lets go of the original."""
        self._finish(self.problem)
        self.drop_handle()
        _by_inode.pop(self._inode, None)
        if keeper := self._keeper:
            keeper.close()

    def discard(self) -> None:
        self.close()
        os.close(self.fd)

    def _receive(self, seconds: float) -> None:
        waiting = select.poll()
        waiting.register(self.channel, select.POLLIN)
        if not waiting.poll(1000 * seconds):
            if time.monotonic() - self._heard_at > PATIENCE_SECONDS:
                self._finish(NO_ANSWER)
            return
        self._heard_at = time.monotonic()
        data, fds, *_ = socket.recv_fds(self.channel, agent.MOST_MESSAGE_BYTES, 1)
        match json.loads(data) if data else "the process that copies it has ended":
            case list(identity) if fds:
                self.identity, self.handle = Identity(*identity), fds[0]
                os.set_inheritable(self.handle, False)
            case None | str() as problem:
                self._finish(problem)

    def _finish(self, problem: str | None) -> None:
        self.problem = problem
        self.channel.close()
        _arriving.discard(self)


class Mirror:
    """A local file that follows a remote one as it grows. Its time is 0 until there is one."""

    def __init__(self, path: str, root: int, since_ns: int, most_bytes: int) -> None:
        """A file that was last written before `since_ns` is ignored."""
        self._channel, self.fd = _ask_for_copy(["mirror", path, since_ns, most_bytes], root)

    def close(self) -> None:
        self._channel.close()
        os.close(self.fd)


def copy_behind(fd: int) -> LocalCopy | None:
    return _by_inode.get(_inode_of(fd)) if _by_inode else None


def follow_arrivals(wait: bool = False) -> None:
    """Takes note of the copies that have become whole, or never will."""
    for copy in list(_arriving):
        copy._receive(0)
        while wait and copy.arriving:
            copy._receive(_OPEN_SECONDS)


def _inode_of(fd: int) -> tuple[int, int]:
    status = os.fstat(fd)
    return status.st_dev, status.st_ino


def _ask_for_copy(request: list[object], root: int | None) -> tuple[socket.socket, int]:
    """The socket for the replies, and a read-only descriptor of a file that has no name."""
    import tempfile  # Few runs need it, and it brings three compression libraries.

    folder = next((f for f in _FOLDERS if os.access(f, os.W_OK)), _FOLDERS[0])
    with tempfile.TemporaryFile(dir=folder) as file:
        os.utime(file.fileno(), (0, 0))
        channel = _ask(request, [file.fileno(), *filter(None, [root])])
        return channel, os.open(f"/proc/self/fd/{file.fileno()}", os.O_RDONLY)


def _ask(request: list[object], fds: Sequence[int]) -> socket.socket:
    """Returns once the agent has begun, so that a busy host is not taken for a hung server."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if _agent()[0].poll() is not None:
        _agent.cache_clear()
    try:
        with theirs:
            socket.send_fds(_agent()[1], [json.dumps(request).encode()], [theirs.fileno(), *fds])
        ours.settimeout(_START_SECONDS)
        ours.recv(1)
    except OSError:
        ours.close()
        raise
    return ours


@functools.cache
def _agent() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """It has none of our streams, so that a hung child keeps no pipeline waiting."""
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    ours.settimeout(_START_SECONDS)
    with theirs:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", agent.__file__],
            stdin=theirs.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
        )
    return process, ours
