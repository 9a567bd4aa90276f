"""The probes that count and time calls.

A return address is never replaced: that breaks exceptions, coroutines, signal stacks and
backtraces. A function is probed at its exits, and where it leaves by a tail call into unknown
code, after the calls to it.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping

from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.worker.jobs.calls import ends_unseen
from ebpfprof.worker.jobs.sites import Function, Site, Sites

ENTERS, LOOPS, LEAVES, CUTS = (1 << bit for bit in range(32, 36))  # As in bpf/probes/calls.bpf.c.
_MOST_RETURN_SITES = 1024


def call_probes(binary: Binary, numbered: Iterable[tuple[int, Function]]) -> list[Probe]:
    tags: defaultdict[int, int] = defaultdict(int)
    sites: dict[int, Site] = {}
    for number, function in numbered:
        entry = function.entry_apart
        exits = {way_out.site.offset: way_out for way_out in function.exits or ()}
        tags[entry.offset] |= number | ENTERS | (LOOPS if function.reentered else 0)
        sites[entry.offset] = entry
        for offset, way_out in exits.items():
            if offset not in sites or sites[offset].condition == way_out.site.condition:
                tags[offset] |= LEAVES | (CUTS if way_out.tail_call else 0)
                sites.setdefault(offset, way_out.site)
    return [Probe("count_call", binary, sites[offset], tag) for offset, tag in tags.items()]


def caller_probes(found: Mapping[Binary, Sites], probed: Iterable[Function]) -> list[Probe]:
    names = {name for function in probed if ends_unseen(function) for name in function.names}
    return [
        Probe("finish_call", binary, marker.site)
        for binary, sites in found.items()
        for marker in sites.markers
        if marker.name in names
    ][:_MOST_RETURN_SITES]
