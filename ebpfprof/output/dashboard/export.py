"""The data of a dashboard that has no server.

Stacks, timelines, threads and diffs depend on the range that the reader drags, so
`web/offline.js` sums them from the events. Every other document is answered beforehand.
"""

from collections import defaultdict
from urllib.parse import urlencode

import numpy as np

from ebpfprof.analysis import comparability
from ebpfprof.analysis.diff import Comparison, Side
from ebpfprof.common.units import MILLISECOND, SECOND
from ebpfprof.output.dashboard.comparison import comparison, matched_labels
from ebpfprof.output.dashboard.documents import DOCUMENTS
from ebpfprof.output.dashboard.documents.overview import Extract, has_interpreter, ranges
from ebpfprof.output.dashboard.documents.profile import stack_columns
from ebpfprof.output.dashboard.documents.threads import ThreadIdentity, identity
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import selection_of
from ebpfprof.recording import query
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection


def snapshot(recording: Recording, selection: Selection, *, ranged: bool = True) -> Document:
    """Unless `ranged`, the selection ends at a live page's moment, which withholds no view."""
    answers: Document = {}
    filters = selection if ranged else selection._replace(end_ns=None)
    for name, endpoint in DOCUMENTS.items():
        for parameters in endpoint.exported(recording, filters):
            asked = selection_of(recording, parameters)
            narrowed = selection._replace(profile=asked.profile, pids=asked.pids or selection.pids)
            key = f"{name}?{urlencode(sorted(parameters.items()))}"
            answers[key] = endpoint.document(recording, narrowed, parameters)
    start, end = recording.span(selection)
    shown = [*(f"process {p}" for p in selection.pids), *(f"thread {t}" for t in selection.threads)]
    answers["summary?"].extract = Extract(start / SECOND, end / SECOND, selection.profile, shown)
    return {
        "answers": answers,
        "events": {
            profile.name: _events(recording, selection._replace(profile=profile.name))
            for profile in recording.profiles()
        },
    }


def diff_snapshot(a: Side, b: Side, verdict: Comparison, *, ranged: bool = True) -> Document:
    """B's dashboard, which opens on its comparison with A."""
    document = snapshot(b.recording, b.selection, ranged=ranged)
    document["answers"]["summary?"].has_baseline = True
    document["answers"]["baseline?"] = comparison(a, b, verdict)
    return document


def _events(recording: Recording, selection: Selection) -> Document:
    if selection.kind.level:
        selection = selection._replace(start_ns=None)
    rows = query.events(recording, selection)
    ids, thread_of_row = np.unique(rows.threads, return_inverse=True)
    _, firsts, stack_of_row = np.unique(rows.threads << 32 | rows.stacks, True, True)
    trees = []
    for interpreter_frames in (False, True) if has_interpreter(recording) else (False,):
        detail = selection._replace(lines=True, interpreter_frames=interpreter_frames)
        tree, nodes = merged_tree(recording, detail, rows.take(firsts), same_function)
        matched = matched_labels(recording, tree.labels)
        trees.append(
            {"stacks": stack_columns(tree), "node": nodes.astype(np.int32), "matched": matched}
        )
    measured = recording.stacks.root[rows.stacks] < UNMEASURED_ROOT
    return {
        "level": selection.kind.level,
        "threads": [
            ThreadIdentity(*identity(recording, recording.thread(id))) for id in ids.tolist()
        ],
        "millisecond": rows.times // MILLISECOND,
        "thread": thread_of_row.astype(np.int32),
        "stack": stack_of_row.astype(np.int32),
        "weight": rows.weights,
        "samples": np.where(measured, rows.counts, 0).astype(np.int32),
        "trees": trees,
        "gaps": ranges(recording.gaps_in(selection)),
        "gaps_by_pid": _gaps_by_pid(recording, selection, ids.tolist()),
        "caveats": list(comparability.gaps(recording, selection.profile, "the recording")),
    }


def _gaps_by_pid(recording: Recording, selection: Selection, thread_ids: list[int]) -> Document:
    """Of these threads' processes, where they differ from those of the whole selection."""
    images = defaultdict(list)
    for process in recording.processes_in(selection):
        images[process.pid].append(process)
    common = recording.gaps_in(selection)
    return {
        str(pid): ranges(own)
        for pid in sorted({recording.process_of(id).pid for id in thread_ids})
        if (own := recording.gaps(selection.profile, images[pid])) != common
    }
