"""Keeps what was parsed of recently named binaries, without keeping their files open."""

import os
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, NamedTuple

from ebpfprof.binary.elf import BadBinary, ElfFile
from ebpfprof.binary.names import debuginfod, dwz
from ebpfprof.binary.names.lines import Lines
from ebpfprof.binary.names.namer import Namer
from ebpfprof.binary.names.sources import Identity, Sources, matching
from ebpfprof.files import open_regular

_MAX_BYTES = 48 << 20
_MAX_ENTRIES = 256


class _Entry(NamedTuple):
    namer: Namer
    borrowed: list[tuple[ElfFile, int]]
    """Each file that came from the caller, and its place among the caller's descriptors."""
    download: IO[bytes] | None


_entries: OrderedDict[Hashable, _Entry] = OrderedDict()


def namer_for(files: Sequence[int], identity: Identity | None = None) -> Namer:
    """Good while `files` are open. Without `identity`, the first of them is the binary."""
    key = identity, tuple(map(_file_key, files))
    entry = _entries[key] = _entries.pop(key, None) or _load(files, identity)
    for file, place in entry.borrowed:
        file.fd = files[place]
    return entry.namer


def trim() -> None:
    """The newest entry stays whatever its size: it would only be parsed again in a second."""
    size = sum(entry.namer.nbytes for entry in _entries.values())
    while len(_entries) > 1 and (size > _MAX_BYTES or len(_entries) > _MAX_ENTRIES):
        _, oldest = _entries.popitem(last=False)
        size -= oldest.namer.nbytes
        if oldest.download:
            oldest.download.close()


def _file_key(descriptor: int) -> tuple[int, ...]:
    status = os.fstat(descriptor)
    return status.st_dev, status.st_ino, status.st_size, status.st_ctime_ns


def _load(files: Sequence[int], identity: Identity | None) -> _Entry:
    if identity is None:
        sources = Sources.of(ElfFile(files[0]), files[1:])
        identity = Identity.of(sources.files[0])
    else:
        sources = Sources(list(matching(identity, files)))
    borrowed = [(file, files.index(file.fd)) for file in sources.files]
    download = None
    lines = next(filter(None, map(_lines, sources.dwarf)), None)
    if lines is None and (download := debuginfod.download(identity.build_id)):
        sources = Sources([*sources.files, ElfFile(download.fileno())])
        lines = _lines(sources.files[-1])
    return _Entry(Namer(sources, lines), borrowed, download)


def _lines(elf: ElfFile) -> Lines | None:
    """Damaged or oversized debug info costs the lines, and not the names."""
    try:
        with _supplement(elf) as supplement:
            return Lines(elf, supplement)
    except (BadBinary, MemoryError, OSError):
        return None


@contextmanager
def _supplement(elf: ElfFile) -> Iterator[ElfFile | None]:
    """dwz's shared file. Only the debug file tells its name, so we open it with our own rights."""
    path, build_id = dwz.link(elf) or ("", "")
    with ExitStack() as opened:
        candidates = []
        if build_id:
            folder = os.path.dirname(os.readlink(f"/proc/self/fd/{elf.fd}"))
            by_id = f"/usr/lib/debug/.build-id/{build_id[:2]}/{build_id[2:]}.debug"
            for place in (os.path.join(folder, path), by_id):
                with suppress(OSError):
                    candidates.append(open_regular(place))
                    opened.callback(os.close, candidates[-1])
        found = next(matching(Identity(build_id, None), candidates), None)
        if found is None and (download := debuginfod.download(build_id)):
            found = ElfFile(opened.enter_context(download).fileno())
        yield found
