"""Folded stacks: `process;root;…;leaf VALUE`, a line for each distinct stack."""

from typing import BinaryIO

import numpy as np

from ebpfprof.common.text import printable
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def _frame(label: Label) -> bytes:
    return printable(label.text).replace(";", ":").encode() or b"?"


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    tree = query.call_tree(recording, selection, identity=_frame)
    texts = np.array([_frame(label) for label in tree.labels], object)
    for weights, lengths, labels in tree.stacks():
        frames, start = texts[labels].tolist(), 0
        for weight, end in zip(weights.tolist(), lengths.cumsum().tolist(), strict=True):
            out.write(b"%b %d\n" % (b";".join(frames[start:end]), weight))
            start = end
