"""Folded stacks: `process;root;…;leaf VALUE`, a line for each distinct stack."""

from typing import BinaryIO

import numpy as np

from ebpfprof.common.text import printable
from ebpfprof.output.formats import Format
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_LINES_PER_WRITE = 64


def _frame(label: Label) -> bytes:
    return printable(label.text).replace(";", ":").encode() or b"?"


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    tree = query.call_tree(recording, selection, identity=_frame)
    texts = np.array([_frame(label) for label in tree.labels], object)
    for weights, lengths, labels in tree.stacks():
        frames, start = texts[labels].tolist(), 0
        pieces: list[bytes] = []
        for weight, end in zip(weights.tolist(), lengths.cumsum().tolist(), strict=True):
            pieces += (b";".join(frames[start:end]), b" %d\n" % weight)
            start = end
            if len(pieces) >= 2 * _LINES_PER_WRITE:
                out.write(b"".join(pieces))
                pieces = []
        out.write(b"".join(pieces))


FORMAT = Format(extensions=(".folded", ".collapsed", ".txt"), binary=False, write=write)
