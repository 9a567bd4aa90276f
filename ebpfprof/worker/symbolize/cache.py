"""Keeps what was parsed of recently named binaries, without keeping their files open."""

import os
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import IO

from ebpfprof.common.files import Identity, open_regular
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.symbolize import debuginfod, dwz
from ebpfprof.worker.symbolize.lines import Lines
from ebpfprof.worker.symbolize.sources import DebugId, SymbolSources, matching
from ebpfprof.worker.symbolize.symbolizer import Symbolizer

_USUAL_BYTES = 32 << 20
_MAX_BYTES = 1 << 30
_MAX_ENTRIES = 256
# An entry outlasts its last use by this many times the CPU time that went into it, whatever its
# size. Otherwise a large program and its libc would push each other out every second.
_PATIENCE = 100
_MAX_IDLE_SECONDS = 300


@dataclass
class _Entry:
    symbolizer: Symbolizer
    borrowed: list[tuple[ElfFile, int]]
    """Each file that came from the caller, and its place among the caller's descriptors."""
    download: IO[bytes] | None
    cpu_seconds: float = 0.0
    keep_until: float = 0.0


_entries: dict[Hashable, _Entry] = {}
"""The least recently used first."""


@contextmanager
def symbolizer_for(
    files: Sequence[int], identity: tuple[str, int | None] | None, dwarf: bool
) -> Iterator[Symbolizer]:
    """Without `identity`, the first of the files is the binary and tells it."""
    started = time.thread_time()
    key = identity, dwarf, tuple(map(Identity.of, files))
    entry = _entries.pop(key, None) or _load(files, identity and DebugId(*identity), dwarf)
    for file, place in entry.borrowed:
        file.fd = files[place]
    yield entry.symbolizer
    entry.cpu_seconds += time.thread_time() - started
    entry.keep_until = time.monotonic() + min(_PATIENCE * entry.cpu_seconds, _MAX_IDLE_SECONDS)
    _entries[key] = entry
    _trim()


def _trim() -> None:
    size = sum(entry.symbolizer.nbytes for entry in _entries.values())
    for key, entry in list(_entries.items())[:-1]:
        limit = _MAX_BYTES if time.monotonic() < entry.keep_until else _USUAL_BYTES
        if size > limit or len(_entries) > _MAX_ENTRIES:
            size -= _entries.pop(key).symbolizer.nbytes
            if entry.download:
                entry.download.close()


def _load(files: Sequence[int], identity: DebugId | None, dwarf: bool) -> _Entry:
    if identity is None:
        sources = SymbolSources.of(ElfFile(files[0]), files[1:])
        identity = DebugId.of(sources.files[0])
    else:
        sources = SymbolSources(list(matching(identity, files)))
    borrowed = [(file, files.index(file.fd)) for file in sources.files]
    if not dwarf:
        return _Entry(Symbolizer(sources, None), borrowed, None)
    download = None
    lines = next(filter(None, map(_lines, sources.dwarf)), None)
    if lines is None and (download := debuginfod.download(identity.build_id)):
        sources = SymbolSources([*sources.files, ElfFile(download.fileno())])
        lines = _lines(sources.files[-1])
    return _Entry(Symbolizer(sources, lines), borrowed, download)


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
        found = next(matching(DebugId(build_id, None), candidates), None)
        if found is None and (download := debuginfod.download(build_id)):
            found = ElfFile(opened.enter_context(download).fileno())
        yield found
