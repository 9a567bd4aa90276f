"""speedscope's JSON, as a sampled profile of the distinct stacks."""

from typing import BinaryIO

import msgspec

from ebpfprof.analysis.heap.usage import provenance
from ebpfprof.common.text import printable
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_SCHEMA = "https://www.speedscope.app/file-format-schema.json"


class _Frame(msgspec.Struct, omit_defaults=True):
    name: str
    file: str | None = None
    line: int | None = None


def _frame(label: Label) -> _Frame:
    return _Frame(printable(label.text), label.file and printable(label.file), label.line)


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    """Puts all processes in one profile, so that its total is the recording's."""
    tree = query.call_tree(recording, selection)
    samples: list[msgspec.Raw] = []
    weights: list[int] = []
    for batch_weights, lengths, labels in tree.stacks():
        frames, ends = (labels - 1).tolist(), lengths.cumsum().tolist()
        stacks = [frames[start:end] for start, end in zip([0, *ends], ends, strict=False)]
        # Encoded batch by batch: as Python lists, the stacks would take ten times the memory.
        samples.append(msgspec.Raw(msgspec.json.encode(stacks)[1:-1]))
        weights += batch_weights.tolist()
    title = " | ".join([selection.kind.title, *provenance(recording, selection)])
    name = printable(f"{recording.path.name}: {title}")
    profile = {
        "type": "sampled",
        "name": name,
        "unit": "none" if selection.kind.unit == "count" else selection.kind.unit,
        "startValue": 0,
        "endValue": sum(weights),
        "samples": samples,
        "weights": weights,
    }
    document = {
        "$schema": _SCHEMA,
        "name": name,
        "exporter": "ebpfprof",
        "activeProfileIndex": 0,
        "shared": {"frames": [_frame(label) for label in tree.labels[1:]]},
        "profiles": [profile],
    }
    # `<` only occurs inside strings, and escaped it cannot end a script that embeds the file.
    out.write(msgspec.json.encode(document).replace(b"<", b"\\u003c") + b"\n")
