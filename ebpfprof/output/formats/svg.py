"""A flame graph in one SVG file. It has no script, so it shows wherever an image does.

The root is at the top: one deep, thin stack would otherwise push all that matters off the screen.
"""

import colorsys
import textwrap
import zlib
from collections.abc import Iterator
from html import escape
from typing import BinaryIO

import numpy as np

from ebpfprof.analysis.heap.usage import provenance
from ebpfprof.common import text
from ebpfprof.recording import query
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree

_WIDTH, _MARGIN, _HEADER, _ROW = 1200, 12, 62, 17
_GRAPH_WIDTH = _WIDTH - 2 * _MARGIN
_CHARACTER_WIDTH = 6.7
_NARROWEST = 0.2
_MOST_ROWS = 1100
_NOTE_LETTERS = 130  # as many as fit beside the legend

# Hue in degrees, how far a name may shift it, and saturation.
COLOURS = {
    "native": (28, 18, 0.90),
    "kernel": (208, 12, 0.70),
    "managed": (135, 22, 0.50),
    "interpreter": (275, 12, 0.50),
    "unmeasured": (345, 0, 0.35),
}
_GREY = (220, 0, 0.10)
_STYLE = (
    "text{font:11px ui-monospace,'DejaVu Sans Mono',Menlo,Consolas,monospace;fill:#1c1e21;"
    "pointer-events:none}"
    ".title{font:600 16px system-ui,sans-serif}.note{font:12px system-ui,sans-serif;fill:#5b616b}"
    "g:hover rect{stroke:#1c1e21;stroke-width:1}"
)


def write(recording: Recording, selection: Selection, out: BinaryIO) -> None:
    tree = query.call_tree(recording, selection)
    whole = int(tree.total[0])
    scale = _GRAPH_WIDTH / whole if whole > 0 else 0
    shown = np.flatnonzero((tree.total * scale >= _NARROWEST) & (tree.depth < _MOST_ROWS))
    notes = textwrap.wrap(" · ".join(_notes(recording, selection)), _NOTE_LETTERS)
    top = _HEADER + _ROW * (len(notes) - 1)
    height = top + _ROW * (int(tree.depth[shown].max(initial=0)) + 1) + _MARGIN
    kinds = {tree.labels[label].kind for label in set(tree.label[shown].tolist())}
    parts = [
        '<?xml version="1.0" encoding="UTF-8"?>',
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
        f' viewBox="0 0 {_WIDTH} {height}">',
        f"<style>{_STYLE}</style>",
        f'<rect width="{_WIDTH}" height="{height}" fill="#fff"/>',
        f'<text class="title" x="{_MARGIN}" y="26">{_escaped(_title(selection, tree))}</text>',
        *(_note(_MARGIN, 46 + _ROW * row, note) for row, note in enumerate(notes)),
        *_legend(kinds),
    ]
    lefts = tree.lefts()
    for node in shown.tolist():
        label, weight = tree.labels[tree.label[node]], int(tree.total[node])
        cost = f"{text.quantity(weight, selection.kind.unit)}, {weight / whole:.2%}"
        x, y = _MARGIN + lefts[node] * scale, top + _ROW * tree.depth[node]
        parts.append(_box(label, cost, weight, x, y, weight * scale))
    out.write("\n".join([*parts, "</svg>\n"]).encode())


def _title(selection: Selection, tree: CallTree) -> str:
    processes = sorted(tree.children(0), key=lambda node: -tree.total[node])
    names = [text.shorten(tree.labels[tree.label[node]].function, 24) for node in processes[:3]]
    more = f" and {len(processes) - 3:,} more" if len(processes) > 3 else ""
    return f"{selection.kind.title}: {', '.join(names) or 'nothing was recorded'}{more}"


def _notes(recording: Recording, selection: Selection) -> Iterator[str]:
    health = query.health(recording, selection)
    start, end = recording.span(selection)
    when = f"from {text.duration(start)} to" if start else "in"
    when = "at" if selection.kind.level else when
    yield f"{text.quantity(health.weight, selection.kind.unit)} {when} {text.duration(end)}"
    if not selection.kind.level and (missing := end - start - recording.recorded_in(selection)):
        yield f"{text.duration(missing)} of that not recorded"
    if how := provenance(recording, selection):
        yield from how
    elif health.samples:
        yield f"{text.counted(health.samples, 'sample')}, {health.lost:,} lost"
        yield f"{text.percent(health.complete / health.samples)} complete"
    if health.named is not None:
        yield f"{text.percent(health.named)} named"


def _note(x: int, y: int, words: str) -> str:
    return f'<text class="note" x="{x}" y="{y}">{_escaped(words)}</text>'


def _legend(kinds: set[str]) -> Iterator[str]:
    x = _WIDTH - _MARGIN
    for kind in reversed(COLOURS):
        if kind in kinds:
            x -= 26 + 7 * len(kind)
            colour = _colour(Label("", kind=kind), varied=False)
            yield f'<rect x="{x}" y="36" width="11" height="11" rx="2" fill="{colour}"/>'
            yield _note(x + 16, 46, kind)


def _box(label: Label, cost: str, weight: int, x: float, y: int, width: float) -> str:
    name = text.printable(label.text)
    module = f" in {label.module}" if label.module and label.named else ""
    room = int((width - 6) / _CHARACTER_WIDTH)
    caption = name if len(name) <= room else f"{name[: room - 1]}…"
    gap = 0.6 if width > 2 else 0
    return (
        f'<g data-weight="{weight}"><title>{_escaped(f"{name}{module} ({cost})")}</title>'
        f'<rect x="{x:.2f}" y="{y}" width="{width - gap:.2f}" height="{_ROW - 1}" rx="2"'
        f' fill="{_colour(label)}"/>'
        + (f'<text x="{x + 3:.1f}" y="{y + 12}">{_escaped(caption)}</text>' if room >= 3 else "")
        + "</g>"
    )


def _colour(label: Label, *, varied: bool = True) -> str:
    """Depends on the kind of code and the name, so a function looks the same in every graph."""
    hue, spread, saturation = COLOURS.get(label.kind, _GREY)
    seed = zlib.crc32(label.function.encode()) if varied else 0x8080
    shifted = (hue + spread * ((seed & 0xFF) / 128 - 1)) / 360
    lightness = 0.68 + 0.10 * (seed >> 8 & 0xFF) / 255 if label.is_code else 0.84
    channels = colorsys.hls_to_rgb(shifted, lightness, saturation * (1 if label.named else 0.45))
    return "#" + "".join(f"{round(channel * 255):02x}" for channel in channels)


def _escaped(untrusted: str) -> str:
    return escape(text.printable(untrusted), quote=False)
