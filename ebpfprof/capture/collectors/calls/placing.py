"""The probes that count and time calls.

A return address is never replaced: that breaks exceptions, coroutines, signal stacks and
backtraces. A function is probed at its exits, and where it leaves by a tail call into unknown
code, after the calls to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ebpfprof.capture.collectors.records import pack_tag
from ebpfprof.capture.kernel.btf import types_of
from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.calls import ends_unseen
from ebpfprof.worker.jobs.sites import Function, Site, Sites

_MOST_RETURN_SITES = 1024


def call_probes(binary: Binary, numbered: Iterable[tuple[int, Function]]) -> list[Probe]:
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


def caller_probes(found: Mapping[Binary, Sites], probed: Iterable[Function]) -> list[Probe]:
    names = {name for function in probed if ends_unseen(function) for name in function.names}
    return [
        Probe("finish_call", binary, marker.site)
        for binary, sites in found.items()
        for marker in sites.markers
        if marker.name in names
    ][:_MOST_RETURN_SITES]
