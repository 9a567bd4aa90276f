"""Typed messages between our processes: msgpack with flat numpy arrays, never pickle."""

import struct
from collections.abc import Iterator
from typing import Any, Generic, TypeVar, get_args

import msgspec
import numpy as np

T = TypeVar("T")

MAX_MESSAGE_BYTES = 256 << 20
_LENGTH = struct.Struct("<I")


class WireError(Exception):
    """The peer sent something that is not a valid message."""


def _array_to_bytes(value: object) -> memoryview:
    if not isinstance(value, np.ndarray):
        raise NotImplementedError(f"cannot send {type(value).__name__}")
    # The first byte is the item size, so that a sender's wrong dtype is an error, not garbage.
    return memoryview(bytes([value.itemsize]) + value.tobytes())


def _array_from_bytes(annotation: Any, value: bytes) -> object:
    dtype = np.dtype(get_args(get_args(annotation)[1])[0])
    if value[:1] != bytes([dtype.itemsize]):
        raise ValueError(f"expected an array of {dtype}")
    return np.frombuffer(value[1:], dtype)


_encoder = msgspec.msgpack.Encoder(enc_hook=_array_to_bytes)


def encode(message: object) -> bytes:
    """The message with its length in front."""
    body = _encoder.encode(message)
    return _LENGTH.pack(len(body)) + body


class Decoder(Generic[T]):
    """Cuts a byte stream into messages and checks each against a type."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, dec_hook=_array_from_bytes)
        self._pending = bytearray()

    def feed(self, data: bytes) -> Iterator[T]:
        """The messages that `data` completes."""
        self._pending += data
        while len(self._pending) >= _LENGTH.size:
            (length,) = _LENGTH.unpack_from(self._pending)
            if length > MAX_MESSAGE_BYTES:
                raise WireError(f"a message of {length} bytes is over the limit")
            end = _LENGTH.size + length
            if len(self._pending) < end:
                return
            body = self._pending[_LENGTH.size : end]
            del self._pending[:end]
            try:
                message: T = self._decoder.decode(body)
            except msgspec.DecodeError as error:
                raise WireError(str(error)) from error
            yield message
