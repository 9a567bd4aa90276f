"""How each thread spent its time, and how much of that was within a function.

A figure is None where its collector was off.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property

import numpy as np

from ebpfprof.analysis.coverage import SwitchTimes
from ebpfprof.arch import ABI
from ebpfprof.common.arrays import I64
from ebpfprof.common.collectors import switches_of
from ebpfprof.recording import heap_facts, query
from ebpfprof.recording.array_ops import distinct, sum_by
from ebpfprof.recording.chunks import EventRows
from ebpfprof.recording.labels import Label
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.schema import UNMEASURED_ROOT
from ebpfprof.recording.selection import Selection
from ebpfprof.recording.tree import CallTree, unroll
from ebpfprof.recording.waits import Waits

ALLOCATOR = "allocator"
"""Used like a profile's name, for the part of `cpu` that is in the native allocator."""
PROFILES = ("offcpu", "runqueue", "lock_wait", "lock_held")

_ALLOCATOR_MODULE = re.compile(r"lib(je|tc|mi)malloc.*")
_ALLOCATOR_FUNCTION = re.compile(
    r"(__GI_)?(__libc_|_int_|_rjem_|je_|tc_|mi_|_+)?"
    r"((m|c|re|v|pv|aligned_)alloc|c?free|(posix_)?memalign|reallocarray|(m|r|d|sd)allocx)"
    # glibc's functions leave for these by tail calls.
    r"|_mid_memalign|__libc_[mc]alloc2|_int_free_(merge_)?chunk|munmap_chunk"
    r"|operator (new|delete)(\[\])?"
)
_DECORATION = re.compile(r"^(__GI_)?_+|(\.(isra|constprop|part|cold|lto_priv)(\.\d+)?)+$")

Figures = dict[int, float | None]


class ThreadTimes:
    def __init__(self, recording: Recording, selection: Selection | None = None) -> None:
        self._recording, self._selection = recording, selection or Selection()
        self._switching = SwitchTimes(recording)
        self._sums: dict[str, Counter[int]] = {}

    def of_threads(self) -> dict[str, Figures]:
        """By the key of the column, for the columns of which anything is known."""
        wakeups, queued = self._figures("wakeups"), self._figures("runqueue")
        runs = self._summed("wakeups") + self._summed("preemptions")
        waits = self._recording.facts(Waits).values()
        longest = {t: ns for w in waits for t, ns in w.longest_queued.items()}
        whole = self._selection.start_ns is None and self._selection.end_ns is None
        columns: dict[str, Figures] = {
            "offcpu_ns": self._figures("offcpu"),
            "wakeups": wakeups,
            "runqueue_ns": queued,
            "runqueue_mean_ns": {
                t: ns / runs[t] if ns and runs[t] else None for t, ns in queued.items()
            },
            "runqueue_max_ns": {t: longest.get(t) if whole else None for t in queued},
            **{f"{name}_ns": self._figures(name) for name in ("lock_wait", "lock_held", ALLOCATOR)},
        }
        return {key: of for key, of in columns.items() if any(v is not None for v in of.values())}

    def knows(self, profile: str, process: int) -> bool:
        if profile == ALLOCATOR:
            return process in self._allocating
        if profile == "lock_held":
            return process in self._probed
        switches = switches_of("offcpu" if profile == "wakeups" else profile)
        return any(self._switching.was_on(process, switch) for switch in switches)

    def within(self, profile: str, functions: Collection[str]) -> Callable[[int, str], float]:
        """The time of a thread in stacks that hold a function, with its part of `[skipped]`."""
        tree, nodes, rows = self._rows(profile)
        names = {name: number for number, name in enumerate(set(map(_bare, functions)))}
        numbers = tree.of_labels(lambda label: names.get(_bare(label.function), -1))
        sums: Counter[tuple[int, int]] = Counter()
        lengths = tree.depth[nodes]
        frames = numbers[unroll(tree.parent, nodes, lengths)]
        owners = np.arange(len(nodes)).repeat(lengths)
        for row, number in np.unique(np.stack([owners, frames], 1)[frames >= 0], axis=0).tolist():
            sums[int(rows.threads[row]), number] += int(rows.weights[row])
        measured, whole = _by_thread(rows), self._summed(profile)

        def time_of(thread: int, function: str) -> float:
            own = sums[thread, names[_bare(function)]]
            return own * whole[thread] / measured[thread] if own else 0.0

        return time_of

    def _figures(self, profile: str) -> Figures:
        sums, threads = self._summed(profile), self._recording.threads.values()
        processes = {thread.process for thread in threads}
        known = {process for process in processes if self.knows(profile, process)}
        known |= {self._recording.thread(thread).process for thread in sums}
        return {t.id: sums[t.id] if t.process in known else None for t in threads}

    def _summed(self, profile: str) -> Counter[int]:
        if profile in self._sums:
            return self._sums[profile]
        if profile == ALLOCATOR:
            _, _, rows = self._rows(profile)
        else:
            rows = query.totals(self._recording, self._selection._replace(profile=profile))
        return self._sums.setdefault(profile, _by_thread(rows))

    def _rows(self, profile: str) -> tuple[CallTree, I64, EventRows]:
        """The tree, the node of each row that has a stack, and those rows."""
        name = "cpu" if profile == ALLOCATOR else profile
        selection = self._selection._replace(profile=name, interpreter_frames=True)
        rows = query.totals(self._recording, selection)
        rows = rows.take(self._recording.stacks.root[rows.stacks] < UNMEASURED_ROOT)
        tree, nodes = merged_tree(self._recording, selection, rows, same_function)
        if profile == ALLOCATOR:
            # Time in the traps of the heap's probes is ours, not the allocator's.
            trapped = tree.below(tree.of_labels(lambda label: label.function in ABI.trap_entries))
            kept = (tree.below(tree.of_labels(_is_allocator)) & ~trapped)[nodes]
            rows, nodes = rows.take(kept), nodes[kept]
        return tree, nodes, rows

    @cached_property
    def _probed(self) -> set[int]:
        return {armed.process for armed in self._recording.armed("locks")}

    @cached_property
    def _allocating(self) -> set[int]:
        """Elsewhere the allocator may be one that has no names, or that is not known."""
        probed = {int(key) for key in self._recording.facts(heap_facts.Summary) if key.isdecimal()}
        return probed | {self._recording.thread(t).process for t in self._summed(ALLOCATOR)}


def _by_thread(rows: EventRows) -> Counter[int]:
    ids, of_row = distinct(rows.threads)
    sums = sum_by(of_row, rows.weights, len(ids))
    return Counter(dict(zip(ids.tolist(), sums.tolist(), strict=True)))


def _is_allocator(label: Label) -> bool:
    return label.kind == "native" and bool(
        _ALLOCATOR_MODULE.fullmatch(label.module) or _ALLOCATOR_FUNCTION.fullmatch(label.function)
    )


def _bare(function: str) -> str:
    """Aliases and a compiler's copies are one function."""
    return _DECORATION.sub("", function)
