"""The methods by which ELF sections are compressed. Each gives None for corrupt data."""

import zlib
from collections.abc import Callable

import zstandard


def _inflate(data: memoryview, limit: int) -> bytes | None:
    try:
        return zlib.decompressobj().decompress(data, limit)
    except zlib.error:
        return None


def _unzstd(data: memoryview, limit: int) -> bytes | None:
    # In pieces, so that a forged size allocates nothing. Linkers write several frames.
    reader = zstandard.ZstdDecompressor().stream_reader(data, read_across_frames=True)
    pieces = []
    try:
        while limit > 0 and (piece := reader.read(min(limit, 1 << 22))):
            pieces.append(piece)
            limit -= len(piece)
    except zstandard.ZstdError:
        return None
    return b"".join(pieces)


DECOMPRESSORS: dict[str | int, Callable[[memoryview, int], bytes | None]] = {
    "ELFCOMPRESS_ZLIB": _inflate,
    "ELFCOMPRESS_ZSTD": _unzstd,
    2: _unzstd,  # pyelftools 0.33 has no name for it.
}
"""From the data, and the most bytes to give."""
