"""symbolic's index of functions, lines and inlined calls, built from DWARF sections."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from symbolic import _lowlevel
from symbolic.debuginfo import Archive
from symbolic.exceptions import SymbolicError

from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.symbolize.demangle import limited
from ebpfprof.worker.symbolize.dwarf_image import Contents, image

_MAX_INLINED = 128

# symbolic's Python wrapper takes several times as long over a look-up as its library does.
_ffi: Any = _lowlevel.ffi
_lib: Any = _lowlevel.lib


class SourceLocation(NamedTuple):
    symbol: str
    """Mangled; empty if the debug info does not say."""
    file: str | None
    line: int | None


class SymCache:
    def __init__(self, elf: ElfFile, sections: Mapping[str, Contents], base: int) -> None:
        """It holds 32-bit offsets from `base`, which is the start of the binary's first segment."""
        self._base = base
        with image(elf, sections, self._base) as memory, _ffi.from_buffer(memory) as data:
            try:
                cache: Any = next(Archive.from_bytes(data).iter_objects()).make_symcache()
            except (SymbolicError, StopIteration) as error:
                raise BadBinary("its debug info is corrupt") from error
        self._owner, self._handle = cache, cache._get_objptr()
        self.nbytes: int = _lib.symbolic_symcache_get_size(self._handle)

    def locations(self, address: int) -> list[SourceLocation]:
        """Outermost first."""
        if not 0 <= address - self._base < 2**32:
            return []
        found = _lib.symbolic_symcache_lookup(self._handle, address - self._base)
        locations = []
        for index in range(found.len - 1, max(0, found.len - _MAX_INLINED) - 1, -1):
            item = found.items[index]
            symbol, path = _bytes(item.symbol), _bytes(item.full_path)
            locations.append(SourceLocation(_symbol(symbol), _path(path), item.line or None))
        _lib.symbolic_lookup_result_free(_ffi.addressof(found))
        return locations


def _bytes(text: Any) -> bytes:
    length = text.len
    return _ffi.unpack(text.data, length) if length else b""


@lru_cache(maxsize=1024)
def _symbol(name: bytes) -> str:
    return "" if name in (b"?", b"<unknown>") else name.decode(errors="replace")


@lru_cache(maxsize=1024)
def _path(path: bytes) -> str | None:
    # DWARF 5 repeats the folder of compilation in the line table. When that folder is relative,
    # as in Debian's packages, joining the two gives malloc/malloc/malloc.c.
    *folders, name = path.split(b"/")
    half = len(folders) // 2
    if half and folders[:half] == folders[half:]:
        path = b"/".join((*folders[half:], name))
    return limited(path.decode(errors="replace")) or None
