"""Profiles as Pyroscope takes them, whether they are pushed or scraped by Alloy."""

import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ebpfprof.common.units import SECOND
from ebpfprof.output.formats.pprof import Encoder, LabelsOf, ProfileHeader
from ebpfprof.recording.array_ops import distinct
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.model import Unmeasured
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection

SETTLE_NS = 10 * SECOND
"""Symbols, and samples that wait for an unwind table, usually arrive within this time."""
_CPU_NUMBER = re.compile(r"/[uR]?[-\d].*")
"""Matches the CPU in the name of a kernel thread, such as `kworker/3:1` and `ksoftirqd/3`."""

Encode = Callable[[EventRows], bytes]


class Limits(NamedTuple):
    """Pyroscope's defaults are 16,000 samples, and a burst of 2 MB for all hosts together."""

    samples: int = 16_000
    size: int = 1_000_000
    """Before compression."""


def series_labels(recording: Recording, thread: int) -> dict[str, str]:
    """Each set of labels is one of a tenant's 5,000 series, so none names a thread or PID."""
    process = recording.process_of(thread)
    return process.labels | {"process": _CPU_NUMBER.sub("", process.name) or process.name}


def by_series(
    recording: Recording, rows: EventRows, labels_of: LabelsOf = series_labels
) -> EventRows:
    """Merges threads that have the same labels, leaving one row for each series and stack."""
    threads, places = distinct(rows.threads)
    first: dict[frozenset[tuple[str, str]], int] = {}
    chosen = [
        first.setdefault(frozenset(labels_of(recording, t).items()), t) for t in threads.tolist()
    ]
    return rows._replace(threads=np.array(chosen, np.int64)[places]).summed()


def encoder(recording: Recording, selection: Selection, header: ProfileHeader) -> Encode:
    return lambda rows: b"".join(Encoder(recording, selection, header, series_labels).parts(rows))


def encode_within(limits: Limits, encode: Encode, rows: EventRows) -> bytes:
    """As many of the heaviest stacks as fit. The others become `[other]`, so the totals stay."""
    order, kept = np.argsort(-rows.weights, kind="stable"), min(len(rows.stacks), limits.samples)
    while True:
        stacks = rows.stacks.copy()
        stacks[order[kept:]] = UNMEASURED_ROOT + Unmeasured.OTHER
        fewer = rows._replace(stacks=stacks).summed()
        if kept and (excess := len(fewer.stacks) - limits.samples) > 0:
            kept = max(kept - 2 * excess, 0)
        elif len(profile := encode(fewer)) <= limits.size or not kept:
            return profile
        else:
            kept = int(0.9 * kept * limits.size / len(profile))
