"""Documents as bytes. A document is JSON whose long columns are numpy arrays."""

import struct
from typing import Any

import msgspec
import numpy as np
import numpy.typing as npt

_ALIGNMENT = 8


def to_json(document: object) -> bytes:
    return msgspec.json.encode(document, enc_hook=lambda value: value.tolist())


def pack(document: object) -> bytes:
    """The JSON's length, the JSON, then the columns, which `web/packing.js` uses where they lie.

    A column stands in the JSON as `{"$column": [type, offset, length]}`.
    """
    columns: list[bytes] = []

    def set_aside(value: npt.NDArray[Any] | np.generic) -> Any:
        if isinstance(value, np.generic):
            return value.item()
        # JavaScript's 64-bit integers do not mix with its numbers.
        kind = "int32" if value.dtype.itemsize <= 4 and value.dtype.kind != "f" else "float64"
        offset = sum(map(len, columns))
        columns.append(value.astype(kind, copy=False).tobytes())
        columns.append(bytes(-len(columns[-1]) % _ALIGNMENT))
        return {"$column": [kind, offset, value.size]}

    text = msgspec.json.encode(document, enc_hook=set_aside)
    text += b" " * (-len(text) % _ALIGNMENT)
    return b"".join([struct.pack("<Q", len(text)), text, *columns])
