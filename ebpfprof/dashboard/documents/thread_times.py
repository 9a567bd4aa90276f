"""What each thread waited for, as further columns of the Threads view."""

from ebpfprof.analysis.waiting.times import Times
from ebpfprof.dashboard.documents import findings
from ebpfprof.dashboard.packing import Document
from ebpfprof.dashboard.parameters import Parameters, is_ranged
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """A figure that is not known is null, and a column of which none is known is left out."""
    columns = Times(recording, selection).of_threads()
    if selection.end_ns is not None and not is_ranged(parameters):
        # Maxima are known only without a range, and must not come and go as a live page updates.
        columns = Times(recording, selection._replace(end_ns=None)).of_threads() | columns
    rows = []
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
            rows.append(who | {key: figures[thread.id] for key, figures in columns.items()})
    return {"columns": list(columns), "threads": rows}


exported = findings.exported
