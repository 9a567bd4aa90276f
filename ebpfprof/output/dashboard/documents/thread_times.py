"""What each thread waited for, as further columns of the Threads view."""

from ebpfprof.analysis.waiting.times import Times
from ebpfprof.output.dashboard.documents import findings
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters, is_ranged
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MEAN = "runqueue_mean_ns"


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """A figure that is not known is null, and a column of which none is known is left out."""
    columns = Times(recording, selection).of_threads()
    if selection.end_ns is not None and not is_ranged(parameters):
        # Maxima are known only without a range, and must not come and go as a live page updates.
        columns = Times(recording, selection._replace(end_ns=None)).of_threads() | columns
    rows: dict[tuple[object, ...], Document] = {}
    for thread in recording.threads.values():
        process = recording.process_of(thread.id)
        known = any(figures[thread.id] is not None for figures in columns.values())
        if known and selection.admits(process, thread):
            who = {
                "pid": process.pid,
                "process": process.name,
                "tid": thread.tid,
                "name": thread.name,
            }
            own, key = {name: of[thread.id] for name, of in columns.items()}, tuple(who.values())
            rows[key] = who | (_joined(rows[key], own) if key in rows else own)
    return {"columns": list(columns), "threads": list(rows.values())}


def _joined(earlier: Document, later: Document) -> Document:
    """A thread is recorded anew in each of a daemon's runs."""
    joined: Document = {}
    for name in later:
        known = [row[name] for row in (earlier, later) if row[name] is not None]
        joined[name] = (max if name == "runqueue_max_ns" else sum)(known) if known else None
    if earlier.get(_MEAN) and later.get(_MEAN):
        waits = sum(row["runqueue_ns"] / row[_MEAN] for row in (earlier, later))
        joined[_MEAN] = joined["runqueue_ns"] / waits
    return joined


exported = findings.exported
