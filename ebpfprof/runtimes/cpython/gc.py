"""CPython's cycle collector. Reference counting frees most objects, and is no pause.

There is no allocation profile. The threshold counts containers made minus those freed, so it is
crossed when short-lived objects peak, and not by the code that makes the lasting ones.
"""

import struct

from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Locator, Observer, Plan, Point
from ebpfprof.capture.runtimes.gc.values import THREAD_POINTER, argument, recall
from ebpfprof.worker.jobs.sites import FindSites

_COLLECT = ("gc_collect_main", "_PyGC_Collect")
# By minor version, these words of _Py_DebugOffsets: gc in the interpreter, and collecting in that.
_DESCRIBED = {13: (10, 72), 14: (11, 82)}
_FREE_THREADED_WORD = 2
# From Include/internal/pycore_gc.h.
_THREAD_INTERPRETER = 16
_STATS_SIZE, _COLLECTED = 24, 8


class CPythonGc(Observer):
    remedy = (
        "use a Python from 3.10 to 3.14 that is not stripped or was built --with-dtrace, or install"
        " its debug symbols (python3-dbg on Debian)"
    )

    def search(self) -> FindSites:
        return FindSites(
            functions=dict.fromkeys(_COLLECT, 2),
            exits=True,
            early_exits=True,
            markers=["python:gc__start", "python:gc__done"],
        )

    def plan(self, at: Locator) -> Plan:
        minor = int((self.build.version or "3.0").split(".")[1])
        points = self._since_313(at, minor) if minor >= 13 else self._until_312(at)
        return Plan(("young", "middle", "full"), points)

    def _until_312(self, at: Locator) -> list[Point]:
        """The generation is an argument of the marker or the function."""
        if at.has("gc__start"):
            start, generation = at.marker("gc__start"), argument(0)
            ended = events.end(recall("generation"), reclaimed_objects=argument(0))
            points = [at.marker("gc__done").emits(events.resume(), ended)]
        else:
            start, generation = at.entry(_COLLECT[0]), argument(1) & 0xFF
            points = [at.exits(_COLLECT[0]).emits(events.resume())]
        kept = events.remember("generation", generation)
        return [*points, start.emits(events.stop(), events.start(generation), kept)]

    def _since_313(self, at: Locator, minor: int) -> list[Point]:
        """The collector chooses a generation itself, or none. Its statistics show which."""
        head = self.build.evidence.found["_PyRuntime"].head
        words = struct.unpack_from(f"{len(head) // 8}Q", head)
        is_known = minor in _DESCRIBED and head.startswith(b"xdebugpy") and len(words) >= 100
        at.require(is_known, "this version is not supported")
        at.require(not words[_FREE_THREADED_WORD], "it is a free-threaded build")
        member, collecting = (words[index] for index in _DESCRIBED[minor])
        state = argument(0).load(_THREAD_INTERPRETER) + member
        idle = state.load(collecting, 4).equals(0)
        stats, key = recall("stats", THREAD_POINTER), THREAD_POINTER
        counts, collected = (
            [stats.load(number * _STATS_SIZE + offset) for number in range(3)]
            for offset in (0, _COLLECTED)
        )
        # One collection adds 1, 2 or 3 to this.
        weighted = counts[0] + counts[1] * 2 + counts[2] * 3
        all_collected = collected[0] + collected[1] + collected[2]
        change, generation = recall("change", key), recall("change", key) - 1
        entry, exits, outermost = at.entry(*_COLLECT), at.exits(*_COLLECT), recall("idle", key)
        return [
            entry.emits(events.remember("idle", idle, key)),
            entry.emits(
                events.remember("stats", state + (collecting - 3 * _STATS_SIZE), key),
                events.remember("weighted", weighted, key),
                events.remember("collected", all_collected, key),
                events.stop(),
                when=outermost,
            ),
            exits.emits(
                events.remember("change", (weighted - recall("weighted", key)) * outermost, key)
            ),
            exits.emits(
                events.start(generation),
                events.resume(),
                events.end(generation, reclaimed_objects=all_collected - recall("collected", key)),
                when=change,
            ),
            exits.emits(events.cancel(), when=outermost & change.equals(0)),
            # A finalizer's attempt at a collection has returned.
            exits.emits(events.remember("idle", 1, key)),
        ]


OBSERVER = CPythonGc
