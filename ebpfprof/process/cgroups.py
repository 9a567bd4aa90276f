"""The cgroup2 tree, and what a cgroup's path says of the processes in it."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from ebpfprof.errors import UserError
from ebpfprof.text import printable

# Docker, containerd, CRI-O and Podman, under systemd's driver and under cgroupfs.
_CONTAINER = re.compile(r"(?:[a-z-]+-)?(?<!conmon-)([0-9a-f]{64})(?:\.scope)?")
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


class Cgroups:
    def __init__(self, subtree: str | None) -> None:
        """`subtree` is a folder in the mount, or a path as /proc/PID/cgroup shows it."""
        mounts = _mount_points()
        self._mount = self.folder = mounts[0] if mounts else None
        self._paths: dict[int, str | None] = {}
        if subtree is not None:
            self._mount, self.folder = _locate(subtree, mounts)

    def path_of(self, cgroup_id: int) -> str | None:
        """An id is the low half of its folder's inode number. None if that has been removed."""
        if cgroup_id not in self._paths:
            self._paths = {cgroup_id: None}
            for folder in self._folders():
                with contextlib.suppress(OSError):
                    path = os.path.normpath(f"/{os.path.relpath(folder, self._mount)}")
                    self._paths[os.stat(folder).st_ino & 0xFFFFFFFF] = path
        return self._paths[cgroup_id]

    def members(self) -> set[int]:
        """The processes of the subtree."""
        found: set[int] = set()
        for folder in self._folders():
            with contextlib.suppress(OSError):
                found.update(map(int, Path(folder, "cgroup.procs").read_text().split()))
        return found

    def _folders(self) -> Iterator[str]:
        if self.folder:
            yield from (folder for folder, _, _ in os.walk(self.folder))


def _mount_points() -> list[Path]:
    lines = os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines()
    points = [fields[1] for fields in map(str.split, lines) if fields[2:3] == ["cgroup2"]]
    return [Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), p)) for p in points]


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
