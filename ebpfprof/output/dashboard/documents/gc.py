"""Each process's collections, and the code behind its pauses and allocations in a range."""

from collections import Counter

import numpy as np

from ebpfprof.analysis import pauses
from ebpfprof.analysis.pause_times import PauseTimes
from ebpfprof.output.dashboard.documents.progress import extent
from ebpfprof.output.dashboard.packing import Document
from ebpfprof.output.dashboard.parameters import Parameters
from ebpfprof.recording.facts import DetectedRuntime
from ebpfprof.recording.gc import HEAP_READINGS, GcSummary
from ebpfprof.recording.labels import Label
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

_MOST_PROCESSES = 6
_MOST_EXPORTED = 50
_MOST_ROWS = 10
_MOST_POINTS = 600


def document(recording: Recording, selection: Selection, parameters: Parameters) -> Document:
    """The runtimes that paused longest in the selected time come first."""
    lineage = recording.lineage
    chosen = {id for process in recording.processes_in(selection) for id in lineage.ids(process.id)}
    summaries = pauses.summaries(recording)
    found, names = [each for each in summaries if each.process in chosen], runtime_names(summaries)
    facts = [fact for fact in recording.facts(DetectedRuntime).values() if fact.process in chosen]
    times = PauseTimes(recording, selection)
    ranked = [(times.of(summary), summary) for summary in found]
    ranked.sort(key=lambda each: (-each[0].ns, -each[0].armed_ns))
    return {
        **extent(recording),
        "processes": [
            _process(recording, summary, selection)
            | {"name": names[summary.process, summary.runtime], "paused": paused._asdict()}
            for paused, summary in ranked[:_MOST_PROCESSES]
        ],
        "more": max(0, len(found) - _MOST_PROCESSES),
        "problems": sorted({fact.problems.get("gc") for fact in facts} - {None}),
    }


def exported(recording: Recording, selection: Selection) -> list[Parameters]:
    """It would give away what a filter of times or threads left out."""
    if selection.threads or selection.start_ns or selection.end_ns is not None:
        return []
    pids = [summary.pid for summary in pauses.summaries(recording)[:_MOST_EXPORTED]]
    return [{}, *({"pid": str(pid)} for pid in pids if pid in (selection.pids or pids))]


def runtime_names(summaries: list[GcSummary]) -> dict[tuple[int, str], str]:
    """By process id and runtime, for a button and the URL. An exec or a reboot repeats a PID."""
    names, seen = {}, Counter[str]()
    for summary in sorted(summaries, key=lambda summary: summary.process):
        seen[name := f"{summary.title} · {summary.pid}"] += 1
        names[summary.process, summary.runtime] = name + f" ({seen[name]})" * (seen[name] > 1)
    return names


def _process(recording: Recording, summary: GcSummary, selection: Selection) -> Document:
    within = Selection(
        threads=selection.threads, start_ns=selection.start_ns, end_ns=selection.end_ns
    )
    start, end = recording.span(within)
    generations = list(enumerate(summary.generations))
    longest = [
        (pause, number)
        for number, each in generations
        for pause in each.longest
        if start <= pause.start_ns < end
    ]
    longest.sort(key=lambda pair: -pair[0].ns)
    lines, classes, total = pauses.allocations(recording, summary, within)
    triggers, _, paused = pauses.heaviest(recording, "gc_pause", summary.pid, within)
    survival = {fate.site: fate.survival for fate in pauses.fates(recording, summary)}
    return {
        "pid": summary.pid,
        "title": f"{summary.title} in {recording.processes[summary.process].name} {summary.pid}",
        "caveat": pauses.caveat(summary),
        "generations": [pauses.figures(summary, *each) for each in generations],
        "longest": [
            {
                "start_ns": pause.start_ns,
                "ns": pause.ns,
                "generation": number,
                "frames": list(map(_frame, pauses.trigger_of(recording, summary.pid, pause)[:3])),
            }
            for pause, number in longest[:_MOST_ROWS]
        ],
        "triggers": {
            "total": paused,
            "lines": [
                _frame(label) | {"weight": w} for label, w in triggers.most_common(_MOST_ROWS)
            ],
        },
        "heap": {
            field: _series(recording, reading, summary.process, start, end)
            for field, reading in HEAP_READINGS.items()
        },
        "allocation": {
            "title": summary.allocation or "Allocated",
            "profile": pauses.allocation_profile(summary),
            "total": total,
            "lines": [
                _frame(label) | {"weight": weight, "survival": survival.get(label)}
                for label, weight in lines.most_common(_MOST_ROWS)
            ],
            "classes": [{"name": n, "weight": w} for n, w in classes.most_common(_MOST_ROWS)],
        },
    }


def _frame(label: Label) -> Document:
    function = label.function if label.is_code else None
    return {"function": function, "file": label.file, "place": pauses.place(label)}


def _series(recording: Recording, reading: str, process: int, start: int, end: int) -> Document:
    runs = [recording.readings(reading, id) for id in recording.lineage.ids(process)]
    times, values = map(np.concatenate, zip(*runs, strict=True))
    kept = slice(max(int(times.searchsorted(start, "right")) - 1, 0), int(times.searchsorted(end)))
    times, values = times[kept], values[kept]
    firsts = np.arange(0, len(times), len(times) // _MOST_POINTS + 1)
    peaks = np.maximum.reduceat(values, firsts) if len(firsts) else values
    return {"times_ns": times[firsts].astype(np.float64), "bytes": peaks}
