"""The cgroup trees, and what a cgroup's path says of the processes in it."""

import contextlib
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ebpfprof.capture.process import procfs
from ebpfprof.common.errors import UserError
from ebpfprof.common.remote.mounts import Mount, mounts_of
from ebpfprof.common.text import printable

# Docker, containerd, CRI-O and Podman, under systemd's driver and under cgroupfs. A runtime that
# is given systemd's `SLICE:PREFIX:ID`, but uses cgroupfs, takes that for the folder's name.
_CONTAINER = re.compile(r"(?:[^:]*:[a-z-]+:|[a-z-]+-)?(?<!conmon[-:])([0-9a-f]{64})(?:\.scope)?")
_UNITS = (".service", ".scope")


def labels_of(path: str) -> dict[str, str]:
    """The innermost systemd unit and container, where there are any."""
    labels = {"cgroup": path}
    for part in path.split("/"):
        if part.endswith(_UNITS):
            labels["unit"] = part
        if container := _CONTAINER.fullmatch(part):
            labels["container"] = container[1]
    return labels


class _Tree:
    """A mounted hierarchy, or the part of it under `folder`."""

    def __init__(self, mount: Path | None, folder: Path | None = None) -> None:
        self._mount, self.folder = mount, folder or mount
        self._paths: dict[int, str | None] = {}

    def path_of(self, cgroup_id: int) -> str | None:
        """An id is the low half of its folder's inode number. None if that has been removed."""
        if cgroup_id and cgroup_id not in self._paths:
            self._paths = {cgroup_id: None}
            for folder in self.folders():
                with contextlib.suppress(OSError):
                    path = os.path.normpath(f"/{os.path.relpath(folder, self._mount)}")
                    self._paths[os.stat(folder).st_ino & 0xFFFFFFFF] = path
        return self._paths.get(cgroup_id)

    def folders(self) -> Iterator[str]:
        if self.folder:
            yield from (folder for folder, _, _ in os.walk(self.folder))


class Cgroups:
    def __init__(self, subtree: str | None) -> None:
        """`subtree` is a folder in the cgroup2 mount, or a path as /proc/PID/cgroup shows it."""
        mounts = _mounts()
        unified = [mount.point for mount in mounts if mount.kind == "cgroup2"]
        if subtree is None:
            self._unified = _Tree(next(iter(unified), None))
        else:
            self._unified = _Tree(*_locate(subtree, unified))
        self._v1 = _Tree(next((m.point for m in mounts if "pids" in m.options), None))
        self.folder = self._unified.folder

    def labels(self, unified_id: int, pids_id: int) -> dict[str, str]:
        """The labels of a process in these cgroups. The v1 tree adds those that cgroup2 lacks."""
        unified, v1 = self._unified.path_of(unified_id), self._v1.path_of(pids_id)
        if (unified is None and self.folder) or (v1 is None and self._v1.folder and unified == "/"):
            return {}  # The cgroup is gone.
        paths = (unified, v1) if unified == "/" else (v1, unified)
        return {key: value for path in paths if path for key, value in labels_of(path).items()}

    def members(self) -> set[int]:
        """The processes of the subtree."""
        found: set[int] = set()
        for folder in self._unified.folders():
            with contextlib.suppress(OSError):
                found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return found


def cpu_cgroups(pid: int) -> list[Path]:
    """The folders of the mounted cgroups that can limit a process's CPU time."""
    rows = (line.split(":", 2) for line in procfs.read(pid, "cgroup").splitlines())
    paths = {name: path for _, names, path in rows for name in names.split(",")}
    path = Path(paths.get("cpu") or paths.get("") or "/")
    for mount in _mounts():
        has_cpu = "cpu" in mount.options if "cpu" in paths else mount.kind == "cgroup2"
        # In a container, a process of the host shows with a path that leaves the mount.
        if has_cpu and ".." not in path.parts and path.is_relative_to(mount.root):
            inner = path.relative_to(mount.root)
            return [mount.point / part for part in (inner, *inner.parents)]
    return []


@functools.cache
def _mounts() -> list[Mount]:
    return [mount for mount in mounts_of(os.getpid()) if mount.kind in ("cgroup", "cgroup2")]


def _locate(subtree: str, mounts: list[Path]) -> tuple[Path, Path]:
    if not mounts:
        raise UserError(
            "--cgroup needs the cgroup2 file system, which is not mounted.",
            "Mount it: `mount -t cgroup2 none /sys/fs/cgroup/unified`.",
        )
    for candidate in (subtree, f"{mounts[0]}/{subtree}") if subtree else ():
        folder = Path(os.path.realpath(candidate))
        for mount in mounts:
            if folder.is_relative_to(mount) and os.path.isdir(folder):
                return mount, folder
    raise UserError(
        f"'{printable(subtree)}' is not a cgroup in the cgroup2 tree at {mounts[0]}.",
        "Give a folder under that, or a path such as /system.slice from /proc/PID/cgroup.",
    )
