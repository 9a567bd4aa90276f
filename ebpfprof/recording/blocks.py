"""Compressed blocks: columns of integers, or a list of strings."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np
import zstandard

from ebpfprof.common.arrays import I64
from ebpfprof.recording.schema import CorruptError, require

MAX_BLOCK_BYTES = 256 << 20

Integers = np.ndarray[Any, np.dtype[np.integer[Any]]]

_columns = msgspec.msgpack.Decoder(list[tuple[int, memoryview]])
_strings = msgspec.msgpack.Decoder(list[str])


def pack_columns(*columns: Integers) -> bytes:
    return _compress([_byte_planes(column) for column in columns])


def pack_strings(strings: Sequence[str]) -> bytes:
    return _compress(strings)


def unpack_columns(block: bytes, count: int, most: int = 0) -> list[I64]:
    """The first `count` columns, or up to `most`. A later release may add more."""
    columns = _columns.decode(_decompress(block))
    require(len(columns) >= count, "a block lacks a column")
    return [_from_byte_planes(width, planes) for width, planes in columns[: most or count]]


def unpack_table(block: bytes, count: int) -> list[I64]:
    """Columns that must be equally long."""
    columns = unpack_columns(block, count)
    require(len({len(column) for column in columns}) == 1, "columns differ in length")
    return columns


def unpack_strings(block: bytes) -> list[str]:
    return _strings.decode(_decompress(block))


def _byte_planes(column: Integers) -> tuple[int, bytes]:
    """All the lowest bytes, then all the next: like bytes together compress far better."""
    values = column.astype("<u8")
    width = max(1, (int(values.max(initial=0)).bit_length() + 7) // 8)
    return width, values.view(np.uint8).reshape(-1, 8)[:, :width].T.tobytes()


def _from_byte_planes(width: int, planes: memoryview) -> I64:
    require(1 <= width <= 8 and len(planes) % width == 0, "a column has a bad width")
    rows = len(planes) // width
    values = np.zeros((rows, 8), np.uint8)
    for index, plane in enumerate(np.frombuffer(planes, np.uint8).reshape(width, rows)):
        values[:, index] = plane
    return values.view("<i8").reshape(rows)


def _compress(value: object) -> bytes:
    compressor = zstandard.ZstdCompressor(level=1, write_checksum=True)
    return compressor.compress(msgspec.msgpack.encode(value))


def _decompress(block: bytes) -> bytes:
    require(isinstance(block, bytes), "a block is not binary")
    try:
        require(0 < zstandard.frame_content_size(block) <= MAX_BLOCK_BYTES, "a block is too large")
        return zstandard.decompress(block)
    except zstandard.ZstdError as error:
        raise CorruptError("a block does not decompress") from error
