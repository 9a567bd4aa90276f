"""Tells which files are remote, without a word to their servers."""

import contextlib
import functools
import os
import re
import stat
import time
from pathlib import Path
from typing import NamedTuple

from ebpfprof.common.files import cached_status

_REMOTE_KINDS = re.compile(
    r"nfs4?|fuse(blk)?(\..*)?|virtiofs|cifs|smb3|ceph|afs|9p|lustre|gpfs|beegfs|wekafs|autofs"
)
_MOST_LINKS = 40


class Mount(NamedTuple):
    device: int
    root: Path
    point: Path
    kind: str
    options: list[str]


def mounts_of(tid: int) -> list[Mount]:
    """Empty if the process is gone."""
    found = []
    with contextlib.suppress(OSError), open(f"/proc/{tid}/mountinfo", "rb") as file:
        for line in map(os.fsdecode, file):
            place, _, source = (part.split() for part in line.partition(" - "))
            device = os.makedev(*map(int, place[2].split(":")))
            root, point = (Path(_unescaped(path)) for path in place[3:5])
            found.append(Mount(device, root, point, source[0], _unescaped(source[-1]).split(",")))
    return found


def is_remote(device: int, tid: int | None = None) -> bool:
    """`tid` is a thread that may see the file system where we do not."""
    second = int(time.monotonic())
    # We could not run without our own root, so there is nothing to gain there.
    if device == _own_root():
        return False
    for viewer in (os.getpid(), *filter(None, [tid])):
        if (remote := _remote_devices(viewer, second).get(device)) is not None:
            return remote
    # It is new, unmounted lazily or in another namespace. NFS and FUSE are listed here too.
    return not os.major(device) and os.path.exists(f"/sys/class/bdi/0:{os.minor(device)}")


def leads_to_remote(path: str, root: int | None = None) -> bool:
    """Whether looking the path up, as `open_regular` would, meets a remote file system."""
    if own := re.fullmatch(r"/proc/(\d+)/exe", path):
        with contextlib.suppress(OSError), contextlib.ExitStack() as opened:
            opened.callback(os.close, program := os.open(path, os.O_PATH))
            return is_remote(cached_status(program).identity.device, int(own[1]))
        return False
    top = "" if root is None else f"/proc/self/fd/{root}"
    with contextlib.suppress(OSError, ValueError):
        names = (path if top else str(Path(path).absolute())).split("/")[::-1]
        walked: list[str] = []
        for _ in range(_MOST_LINKS):
            while True:
                here = "/".join([top, *walked]) if walked else top or "/"
                status = cached_status(here, follow=not walked)
                if is_remote(status.identity.device):
                    return True
                if stat.S_ISLNK(status.mode):
                    break
                if not names:
                    return False
                if (name := names.pop()) == "..":
                    del walked[-1:]
                elif name not in ("", "."):
                    walked.append(name)
            target = os.readlink(here)
            walked = [] if target.startswith("/") else walked[:-1]
            names += target.split("/")[::-1]
    return False


@functools.cache
def _own_root() -> int:
    return os.stat("/").st_dev


@functools.lru_cache(maxsize=8)
def _remote_devices(tid: int, second: int) -> dict[int, bool]:
    """For each mounted device, whether it is remote. An overlay is if one of its layers is."""
    mounts = mounts_of(tid)
    own = mounts if tid == os.getpid() else mounts_of(os.getpid())
    points = tuple(
        f"{mount.point}/"
        for mount in own
        if _REMOTE_KINDS.fullmatch(mount.kind) and mount.kind != "autofs"
    )
    return {
        mount.device: bool(_REMOTE_KINDS.fullmatch(mount.kind))
        or any(f"{layer}/".startswith(points) for layer in _lower_layers(mount))
        for mount in mounts
    }


def _lower_layers(mount: Mount) -> list[str]:
    lists = (option for option in mount.options if option.startswith("lowerdir"))
    return [layer for option in lists for layer in option.partition("=")[2].split(":")]


def _unescaped(text: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), text)
