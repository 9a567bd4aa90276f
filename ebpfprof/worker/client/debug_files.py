"""Finds files that may hold a binary's debug info. The worker checks whether they do."""

import os
import posixpath
import re
from collections.abc import Iterable, Iterator

from ebpfprof.common.files import ELF_MAGIC, open_regular
from ebpfprof.common.remote.copies import LocalCopy
from ebpfprof.common.remote.mounts import leads_to_remote
from ebpfprof.worker.jobs.symbolize import SplitUnit

_SYSTEM_FOLDER = "/usr/lib/debug"
_MAX_CANDIDATES = 8
_BUILD_ID = re.compile(r"(?:[0-9a-f]{2}){2,64}")


def open_debug_files(root_fd: int | None, path: str, build_id: str, debug_link: str) -> list[int]:
    """Descriptors, for the caller to close, of the places where gdb would look.

    `root_fd` is the root folder of the process that mapped `path`; our own is searched too.
    """
    standard = list(_candidates(path, build_id, debug_link, _SYSTEM_FOLDER, beside_binary=True))
    places: list[tuple[int | None, str]] = [
        (None, candidate)
        for folder in _own_folders()
        for candidate in _candidates(path, build_id, debug_link, folder, beside_binary=False)
    ]
    if os.environ.get("DEBUGINFOD_URLS") and _BUILD_ID.fullmatch(build_id):
        places.append((None, f"{_debuginfod_cache()}/{build_id}/debuginfo"))
    return _open_all(places, root_fd, standard, _MAX_CANDIDATES)


def open_split_files(
    root_fd: int | None, path: str, units: Iterable[SplitUnit], most: int
) -> list[int]:
    """Descriptors of split DWARF: the binary's .dwp package, and the .dwo files of these units."""
    home, own_name = posixpath.split(path)
    names, standard = [f"{own_name}.dwp"], [f"{path}.dwp", f"{_SYSTEM_FOLDER}{path}.dwp"]
    # The target chooses these paths, so they must not lead to just any ELF file of the host.
    for unit in (unit for unit in units if unit.name.endswith(".dwo")):
        names.append(posixpath.basename(unit.name))
        # A build folder may have been moved as a whole.
        standard += [
            posixpath.join(home, *parts)
            for parts in ((unit.folder, unit.name), (unit.name,), names[-1:])
        ]
    places: list[tuple[int | None, str]] = [
        (None, f"{folder}/{name}") for folder in _own_folders() for name in names
    ]
    return _open_all(places, root_fd, list(dict.fromkeys(standard)), most)


def _own_folders() -> list[str]:
    return [folder for folder in os.environ.get("EBPFPROF_DEBUG_DIRS", "").split(":") if folder]


def _open_all(
    places: list[tuple[int | None, str]], root_fd: int | None, standard: list[str], most: int
) -> list[int]:
    """`places` are roots and paths. `standard` paths follow, in the target's root and ours."""
    # Even our own root is given as a descriptor, since that rules out /proc's links to open files.
    own_root = os.open("/", os.O_PATH)
    for root in (own_root,) if root_fd is None else (root_fd, own_root):
        places = places + [(root, candidate) for candidate in standard]
    found: dict[tuple[int, int], int] = {}
    for place, candidate in places:
        try:
            if place is not None and leads_to_remote(candidate, place):
                _copy_into(found, LocalCopy(candidate, place), most)
                continue
            descriptor = open_regular(candidate, place)
        except OSError:
            continue
        status = os.fstat(descriptor)
        identity = status.st_dev, status.st_ino
        if identity in found or len(found) == most or not is_elf(descriptor):
            os.close(descriptor)
        else:
            found[identity] = descriptor
    os.close(own_root)
    return list(found.values())


def _copy_into(found: dict[tuple[int, int], int], copy: LocalCopy, most: int) -> None:
    if copy.identity and copy.identity[:2] not in found and len(found) < most:
        found[copy.identity[:2]] = copy.fd
        copy.drop_handle()
    else:
        copy.discard()


def _debuginfod_cache() -> str:
    """Where gdb and debuginfod-find keep what they have downloaded."""
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.environ.get("DEBUGINFOD_CACHE_PATH") or f"{caches}/debuginfod_client"


def is_elf(descriptor: int) -> bool:
    """The target chooses the path, and must not get root to hand the worker just any file."""
    try:
        # Files of /proc claim to be empty, and reading some of them has effects.
        size = os.fstat(descriptor).st_size
        return size > 0 and os.pread(descriptor, len(ELF_MAGIC), 0) == ELF_MAGIC
    except OSError:
        return False


def _candidates(
    path: str, build_id: str, debug_link: str, folder: str, beside_binary: bool
) -> Iterator[str]:
    if _BUILD_ID.fullmatch(build_id):
        yield f"{folder}/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
    name = posixpath.basename(debug_link)
    if not beside_binary:
        # A folder that the user names may simply hold debug files or unstripped copies.
        binary = posixpath.basename(path)
        yield from (f"{folder}/{file}" for file in (name, f"{binary}.debug", binary) if file)
    if name and path.startswith("/"):
        home = posixpath.dirname(posixpath.normpath(path))
        if beside_binary:
            yield f"{home}/{name}"
            yield f"{home}/.debug/{name}"
        yield f"{folder}{home}/{name}"
        if home.startswith("/usr/"):  # Packages still say /lib where the kernel says /usr/lib.
            yield f"{folder}{home.removeprefix('/usr')}/{name}"
