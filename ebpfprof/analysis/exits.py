"""How the targets ended, how their memory changed, and what grew last in one that ran out of it."""

from collections import Counter
from typing import NamedTuple

import msgspec
import numpy as np

from ebpfprof.analysis.own_code import OwnCode
from ebpfprof.common.units import SECOND
from ebpfprof.recording import query
from ebpfprof.recording.exits import ProcessExit
from ebpfprof.recording.labels import Label, Source
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection

LAST_NS = 3 * SECOND
# Pages that are touched are what a limit counts, so those come first. Where only CPU time was
# recorded, the time in the kernel's fault handler stands in for them.
_PROFILES = ("page_faults", "alloc_space", "managed_space", "cpu")
_FAULT_HANDLER = "handle_mm_fault"
_MOST_STACKS = 500
_MOST_EXPLAINED = 10


class LastGrowth(Source, kw_only=True):
    callers: list[Source]
    profile: str
    share: float
    """Of the weight that has a stack, in that profile and in the process's last seconds."""


class Exit(msgspec.Struct):
    pid: int
    name: str
    time_s: float
    status: int | None
    signal: int | None
    oom_killed: bool
    peak_rss_bytes: int | None
    grew_last: LastGrowth | None


class RssChange(NamedTuple):
    first: int
    last: int


def exits(recording: Recording) -> list[Exit]:
    """In the order of time. What grew last is looked for in the latest victims."""
    facts = sorted(recording.facts(ProcessExit).values(), key=lambda fact: fact.time_ns)
    explained = [fact.process for fact in facts if fact.oom_killed][-_MOST_EXPLAINED:]
    found = []
    for fact in facts:
        pid = recording.processes[fact.process].pid
        growth = _last_growth(recording, pid, fact.time_ns) if fact.process in explained else None
        how = fact.status, fact.signal, fact.oom_killed, fact.peak_rss_bytes
        found.append(Exit(pid, fact.name, fact.time_ns / SECOND, *how, growth))
    return found


def rss_change(recording: Recording) -> RssChange | None:
    """The targets' sum at the first reading and at the last. A daemon has no fixed targets."""
    if recording.run.command == "system":
        return None
    if not (series := recording.each_series("rss_bytes", recording.processes)):
        return None
    start = min(times[0] for times, _ in series.values())
    end = max(times[-1] for times, _ in series.values())
    first = sum(sizes[0] for times, sizes in series.values() if times[0] == start)
    last = {process: sizes[-1] for process, (times, sizes) in series.items() if times[-1] == end}
    for fact in recording.facts(ProcessExit).values():
        if fact.oom_killed and fact.peak_rss_bytes and fact.time_ns >= end:
            last[fact.process] = fact.peak_rss_bytes
    total = sum(last.values())
    return RssChange(int(first), int(total)) if np.isfinite(first + total) else None


def _last_growth(recording: Recording, pid: int, end_ns: int) -> LastGrowth | None:
    # The heap's estimates may be dated at the tick after the exit.
    last = Selection("", (pid,), (), max(end_ns - LAST_NS, 0), end_ns + SECOND, lines=True)
    for profile in (name for name in _PROFILES if name in recording.run.profiles):
        if not (stacks := _own_stacks(recording, last._replace(profile=profile))):
            continue
        lines: Counter[Label] = Counter()
        for stack, weight in stacks.items():
            lines[stack[0] if stack else Label("")] += weight
        [(line, weight)] = lines.most_common(1)
        if line.function:
            stack = next(stack for stack, _ in stacks.most_common() if stack[:1] == (line,))
            callers = [Source(*label.source) for label in stack[1:]]
            share = weight / stacks.total()
            return LastGrowth(*line.source, callers=callers, profile=profile, share=share)
    return None


def _own_stacks(recording: Recording, selection: Selection) -> Counter[tuple[Label, ...]]:
    """The measured weight by the application's frames, innermost first."""
    tree, own = query.call_tree(recording, selection), OwnCode(recording)
    counts = tree.of_labels(lambda label: label.is_code)
    if selection.profile == "cpu":
        counts = tree.below(tree.of_labels(lambda label: label.function == _FAULT_HANDLER))
    weights = np.where(counts, tree.self_weight.clip(0), 0)
    stacks: Counter[tuple[Label, ...]] = Counter()
    for node in (-weights).argsort()[:_MOST_STACKS].tolist():
        stacks[tuple(own.frames(tree.path(node)))] += int(weights[node])
    stacks[()] += int(weights.sum()) - stacks.total()
    return +stacks
