"""Adds up a BEAM's collections by Erlang process and by function, in bounded memory."""

from collections.abc import Callable

import msgspec
import numpy as np

from ebpfprof.capture.runtimes.gc.values import ABSENT_WORD
from ebpfprof.common.arrays import Rows
from ebpfprof.runtimes.erlang.facts import Usage

WORD = 8

_SUMS = ("words", "collections", "pause_ns", "binary_words")
_ROW = np.dtype([(name, np.uint64) for name in ("key", "name", "heap_words", *_SUMS)])
_KEPT, _LISTED = 4096, 100


def _usage(name: str, row: Rows) -> Usage:
    words, collections, pause_ns, binary_words = (int(row[field]) for field in _SUMS)
    return Usage(name, words, collections, pause_ns, binary_words * WORD)


class _Totals:
    def __init__(self) -> None:
        self._rows = np.zeros(0, _ROW)
        self._rest = np.zeros(1, _ROW)

    def add(self, new: Rows) -> None:
        rows = np.concatenate([self._rows, new])
        rows = rows[np.argsort(rows["key"], kind="stable")]
        _, firsts, counts = np.unique(rows["key"], return_index=True, return_counts=True)
        merged = rows[firsts + counts - 1]
        merged["heap_words"] = np.maximum.reduceat(rows["heap_words"], firsts)
        for name in _SUMS:
            merged[name] = np.add.reduceat(rows[name], firsts)
        merged = merged[np.argsort(merged["words"] + merged["binary_words"])[::-1]]
        self._rows, self._rest = merged[:_KEPT].copy(), self._beyond(merged, _KEPT)

    def listed(
        self, name_of: Callable[[int], str], pid_of: Callable[[int], str] | None
    ) -> list[Usage]:
        """Lists the largest, and one row for all others."""
        usages = []
        for row in self._rows[:_LISTED]:
            usage = _usage(name_of(int(row["name"])), row)
            if pid_of:
                pid, heap = pid_of(int(row["key"])), int(row["heap_words"]) * WORD
                usage = msgspec.structs.replace(usage, erlang_pid=pid, peak_heap_bytes=heap)
            usages.append(usage)
        rest = _usage("[other]", self._beyond(self._rows, _LISTED)[0])
        return [*usages, rest] if rest.words or rest.collections else usages

    def _beyond(self, rows: Rows, count: int) -> Rows:
        rest = self._rest.copy()
        for name in _SUMS:
            rest[name] += rows[name][count:].sum()
        return rest


class Usages:
    def __init__(self, columns: dict[str, int]) -> None:
        """`columns` is `enum beam_own_word`."""
        self._columns = columns
        self.processes, self.functions = _Totals(), _Totals()

    def add(self, events: Rows) -> bool:
        """Takes rows of `struct gc_event`, and returns whether any was about a process."""
        if not len(events := events[events["owner"] != ABSENT_WORD]):
            return False
        own = {name: events["own"][:, column] for name, column in self._columns.items()}
        rows = np.zeros(len(events), _ROW)
        rows["collections"] = paused = events["pause_start"] != ABSENT_WORD
        rows["pause_ns"] = (events["time"] - events["pause_start"]) * paused
        rows["words"], rows["binary_words"] = events["extra"], own["OWN_BINARY_WORDS"]
        rows["key"], rows["name"] = events["owner"], own["OWN_PROCESS_NAME"]
        rows["heap_words"] = own["OWN_HEAP_WORDS"]
        self.processes.add(rows)

        rows["key"] = rows["name"] = own["OWN_FUNCTION"]
        # A function that asked for an early collection is charged the pause, but not the words.
        early = own["OWN_HEAP_WAS_FULL"] == 0
        skipped = np.zeros(1, _ROW)
        skipped["words"], rows["words"][early] = rows["words"][early].sum(), 0
        self.functions.add(np.concatenate([rows, skipped]) if early.any() else rows)
        return True
