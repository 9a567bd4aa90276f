"""`--calls PATTERN`: how often functions are called, for how long, and what they allocate.

A return address is never replaced: that breaks exceptions, coroutines, signal stacks and
backtraces. A function is probed at its exits, and where it leaves by a tail call into unknown
code, after the calls to it.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping

from ebpfprof.capture.collectors.probing import ProbeCollector
from ebpfprof.capture.collectors.records import pack_tag
from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Pacing, Probe
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.process.images import Image
from ebpfprof.common.collectors import CALLS
from ebpfprof.common.text import counted, percent, printable
from ebpfprof.recording.facts import CallCounts, OtherCalls, ProcessCalls
from ebpfprof.worker.jobs.calls import FindCallSites, ends_unseen
from ebpfprof.worker.jobs.sites import FindSites, Function, Site, Sites

MOST_FUNCTIONS = 256
_MOST_THREADS = 512
_MOST_RETURN_SITES = 1024

CallRows = dict[tuple[int, int], CallCounts]
"""By thread id and function number."""


class CallCollector(ProbeCollector):
    name = "calls"
    pacing = Pacing(budgeted=False)
    divisible = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._numbers: dict[tuple[int, int], int] = {}
        self._functions: list[tuple[str, str]] = []
        self._rows: dict[Image, CallRows] = {}
        self._threads: dict[bytes, tuple[Image, int]] = {}
        self._others = 0

    def wanted(self) -> FindSites:
        patterns = list(self.context.settings[CALLS])
        return FindCallSites(
            patterns=patterns, exits=True, through_tail_calls=True, limit=MOST_FUNCTIONS
        )

    def choose(self, image: Image, found: dict[Binary, Sites]) -> list[Probe]:
        probes, probed, room, left_out = [], [], MOST_FUNCTIONS, 0
        for binary, sites in found.items():
            functions = sites.functions[:room]
            room -= len(functions)
            left_out += sites.left_out + len(sites.functions) - len(functions)
            numbered = []
            for function in functions:
                key = binary.id, function.address
                if self._numbers.setdefault(key, len(self._functions)) == len(self._functions):
                    self._functions.append((min(function.names, key=len), binary.name))
                numbered.append((self._numbers[key], function))
            probes += _call_probes(binary, numbered)
            probed += functions
        if left_out:
            self.context.sink.notice(
                "calls.many",
                f"--calls left out {counted(left_out, 'matching function')}: it probes at most "
                f"{MOST_FUNCTIONS} in a process. Give a narrower pattern.",
            )
        return probes + _caller_probes(found, probed)

    def collect(self, now: int) -> None:
        self._read(now)
        limit, spent = self.context.settings.max_overhead, self.context.budget.spent
        if limit is not None and spent.get(self.name, 0) > limit:
            self.context.sink.notice(
                "calls.overhead",
                f"--calls sees every call, whatever --max-overhead says, and took "
                f"{percent(spent[self.name])} of the target's time. Match rarer functions.",
            )

    def stop(self) -> None:
        if not self._functions and not self.stopped:
            patterns = printable(", ".join(self.context.settings[CALLS]))
            self.context.sink.notice(
                "calls.none",
                f"No function matched --calls {patterns}. A pattern is a glob on the whole name, "
                "such as 'parse_*'; a function that is inlined or stripped cannot be probed.",
            )
        super().stop()

    def _read(self, now: int) -> None:
        sink, totals = self.context.sink, self.bpf.maps["call_totals"]
        changed = set()
        for key in totals:
            born, pid, tid, number = key[["born", "pid", "tid", "function"]].item()
            if (name := key.tobytes()) not in self._threads:
                image = self.context.images.at(pid, born, now)
                self._threads[name] = image, sink.thread_id(image, tid)
            image, thread = self._threads[name]
            value, (function, module) = totals.get(key), self._functions[number]
            counts = dict(zip(value.dtype.names, value.item(), strict=True))
            row = CallCounts(thread, function, module, **counts)
            rows = self._rows.setdefault(image, {})
            if rows.get((thread, number)) != row:
                rows[thread, number] = row
                changed.add(image)
            elif image.end is not None or tid not in image.thread_names:
                totals.delete(key)
                del self._threads[name]
        for image in changed:
            live = {thread for owner, thread in self._threads.values() if owner is image}
            _fold_old_threads(self._rows[image], live)
            sink.emit(ProcessCalls(image.id, list(self._rows[image].values())).record(image.id))
        for image in set(self._rows) - {image for image, _ in self._threads.values()}:
            if image.end is not None:
                del self._rows[image]
        if (others := int(self.bpf.maps["other_calls"].view()[0])) != self._others:
            self._others = others
            sink.emit(OtherCalls(others).record())


def _fold_old_threads(rows: CallRows, live: set[int]) -> None:
    """Adds up the oldest exited threads as thread 0, so that the number of rows stays bounded."""
    gone = sorted({thread for thread, _ in rows if thread and thread not in live})
    for thread, number in itertools.product(gone[:-_MOST_THREADS], {number for _, number in rows}):
        if row := rows.pop((thread, number), None):
            row.thread = 0
            rows[0, number] = rows[0, number].plus(row) if (0, number) in rows else row


def _call_probes(binary: Binary, numbered: Iterable[tuple[int, Function]]) -> list[Probe]:
    tags: defaultdict[int, dict[str, int]] = defaultdict(dict)
    sites: dict[int, Site] = {}
    for number, function in numbered:
        entry = function.entry_apart
        exits = {end.site.offset: end for end in function.exits or ()}
        tags[entry.offset] |= {"function": number, "enters": True, "loops": function.reentered}
        sites[entry.offset] = entry
        for offset, end in exits.items():
            if offset not in sites or sites[offset].condition == end.site.condition:
                tags[offset] |= {"leaves": True} | ({"cuts": True} if end.tail_call else {})
                sites.setdefault(offset, end.site)
    struct = types_of("calls").struct("call_tag")
    return [Probe("count_call", binary, sites[at], pack_tag(struct, tags[at])) for at in tags]


def _caller_probes(found: Mapping[Binary, Sites], probed: Iterable[Function]) -> list[Probe]:
    names = {name for function in probed if ends_unseen(function) for name in function.names}
    return [
        Probe("finish_call", binary, marker.site)
        for binary, sites in found.items()
        for marker in sites.markers
        if marker.name in names
    ][:_MOST_RETURN_SITES]
