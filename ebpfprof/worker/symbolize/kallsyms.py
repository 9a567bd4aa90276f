"""The kernel's functions, by their offset from `_text` modulo 2**64."""

import os
import re
from collections.abc import Iterator

import numpy as np

from ebpfprof.arch import PAGE_SIZE
from ebpfprof.common.arrays import I64, U64
from ebpfprof.common.symbols import Symbol
from ebpfprof.worker.symbolize.demangle import function_name

_NAME_COLUMN = len("ffffffff81000000 T ")
_PIECE = 1 << 18
# The padding in front of a function, and the borders of sections.
_NOT_A_FUNCTION = re.compile(
    r"__(pfx|cfi)_.*|_[se]?(init)?text|_.*_(text|thunk)_(start|end)|__(start|stop|end)_.*"
)


class KernelSymbols:
    """/proc/kallsyms has no sizes: a function is taken to end where the next symbol starts."""

    def __init__(self, descriptor: int) -> None:
        self._base = end_of_text = 0
        self._names = bytearray()
        starts, offsets = [np.empty(0, np.uint64)], [np.empty(0, np.int32)]
        for text in _whole_lines(descriptor):
            self._base = self._base or _address(b"_text", text)
            end_of_text = end_of_text or _address(b"_etext", text)
            addresses, lengths, names = _columns(text)
            starts.append(addresses)
            places = len(self._names) + np.cumsum(lengths) - lengths
            offsets.append(np.where(lengths > 0, places, -1).astype(np.int32))
            self._names += names
        self._core_size = max(0, end_of_text - self._base)
        order = np.argsort(np.concatenate(starts), kind="stable")[: None if self._base else 0]
        self._starts = np.concatenate(starts)[order]
        self._name_offsets = np.concatenate(offsets)[order]

    @property
    def visible(self) -> bool:
        """With kernel.kptr_restrict every address reads as zero."""
        return bool(self._base)

    def all_in_core(self, offsets: U64) -> bool:
        """Elsewhere lie modules and BPF programs, which come and go."""
        return not self._base or bool((offsets < self._core_size).all())

    def symbols(self, offsets: U64) -> list[list[Symbol]]:
        addresses = offsets + np.uint64(self._base)
        following = np.searchsorted(self._starts, addresses, side="right").tolist()
        functions = {position: self._function_before(position) for position in set(following)}
        result = []
        for offset, address, position in zip(
            offsets.tolist(), addresses.tolist(), following, strict=True
        ):
            name, end = functions[position]
            named = address < end
            result.append([Symbol(name if named else f"kernel+{offset:#x}", named=named)])
        return result

    def _function_before(self, position: int) -> tuple[str, int]:
        """Its name and its end, which is 0 if there is none."""
        if position == 0:
            return "", 0
        start = self._starts[position - 1]
        aliases = map(self._entry, range(int(np.searchsorted(self._starts, start)), position))
        functions = [
            (name, owner) for name, owner in aliases if name and not _NOT_A_FUNCTION.fullmatch(name)
        ]
        if not functions:
            return "", 0
        name, owner = min(functions, key=lambda function: _rank(function[0]))
        end = int(self._starts[position]) if position < len(self._starts) else 2**64
        if owner == "[bpf]":
            end = min(end, int(start) + PAGE_SIZE)
        elif not 0 <= int(start) - self._base < self._core_size and not self._continues(
            position, owner
        ):
            end = min(end, (int(start) | PAGE_SIZE - 1) + 1)  # A module's last function.
        return function_name(name), end

    def _continues(self, position: int, owner: str) -> bool:
        """One of the next two symbols (the first may be padding) is a function of this owner."""
        following = range(position, min(position + 2, len(self._starts)))
        return any(name and other == owner for name, other in map(self._entry, following))

    def _entry(self, position: int) -> tuple[str, str]:
        """A function's name and its module in brackets."""
        offset = int(self._name_offsets[position])
        line = self._names[offset : self._names.find(b"\n", offset)] if offset >= 0 else b""
        name, _, owner = line.decode(errors="replace").partition("\t")
        return name, owner


def _whole_lines(descriptor: int) -> Iterator[bytes]:
    text, offset = bytearray(), 0
    while piece := os.pread(descriptor, 1 << 16, offset):
        text += piece
        offset += len(piece)
        if len(text) > _PIECE and (end := text.rfind(b"\n") + 1):
            yield bytes(text[:end])
            del text[:end]
    if len(text) > _NAME_COLUMN:
        yield bytes(text)


def _columns(text: bytes) -> tuple[U64, I64, bytes]:
    """Each line's address, and the names of functions alone: their lengths, and all in a row."""
    characters = np.frombuffer(text, np.uint8)
    ends = np.flatnonzero(characters == ord("\n")) + 1
    lines = np.concatenate(([0], ends))[:-1]
    # A window that slides over the text picks a column out of every line at once.
    digits = np.ndarray(len(text) - 15, "S16", text, strides=(1,))[lines]
    addresses = np.frombuffer(bytes.fromhex(digits.tobytes().decode()), ">u8").astype(np.uint64)
    windows = np.ndarray(len(text) - 5, "S6", text, strides=(1,))
    padding = windows[np.minimum(lines + _NAME_COLUMN, len(windows) - 1)] == b"__pfx_"
    wanted = np.isin(characters[lines + _NAME_COLUMN - 2], list(b"tTwW")) & ~padding
    lengths = np.where(wanted, ends - lines - _NAME_COLUMN, 0)
    runs = np.column_stack((ends - lines - lengths, lengths)).ravel()
    names = characters[: runs.sum()][np.repeat(np.tile([False, True], len(lines)), runs)]
    return addresses, lengths, names.tobytes()


def _address(name: bytes, text: bytes) -> int:
    line = text.find(b" %s\n" % name) + 1 - _NAME_COLUMN
    return int(text[line : line + 16], 16) if line >= 0 else 0


def _rank(name: str) -> tuple[bool, int, int, str]:
    return name.startswith("__ia32_"), len(name) - len(name.lstrip("_")), len(name), name
