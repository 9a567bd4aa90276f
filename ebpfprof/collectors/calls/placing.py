"""The probes that count and time calls.

Any function may throw or switch stacks, so its exits are probed and its return address is left
alone. Only a tail call into the C library gets a return probe.
"""

import re
from collections import defaultdict
from collections.abc import Iterable

from ebpfprof.probes.probe import Probe
from ebpfprof.process.binaries import Binary
from ebpfprof.worker.jobs.sites import Exit, Function, Site

ENTERS, LOOPS, LEAVES, CUTS = (1 << bit for bit in range(32, 36))  # As in bpf/calls.bpf.c.
_PROGRAM = "count_call"
_PLAIN = re.compile(
    r"(?:m|c|re)alloc|free|_Zd[la]Pvm?|mem(?:cpy|move|set|cmp|chr)|m(?:un)?map|sched_yield"
    r"|str(?:n?(?:len|cmp|cpy|cat|dup|casecmp)|r?chr|str|tou?ll?|tod)|v?sn?printf|clock_gettime"
    r"|pthread_(?:mutex_(?:try|un)?lock|rwlock_(?:rd|wr|un)lock|cond_(?:signal|broadcast))"
)
# A thread that is cancelled in one of these unwinds, and would miss its C++ destructors.
_CANCELLABLE = re.compile(
    r"(?:u|nano|clock_nano)?sleep|p?(?:read|write)v?|send|recv|poll|select|epoll_wait|open|close"
    r"|fsync|v?f?printf|f?puts|putchar|fwrite|fflush|pthread_(?:join|cond_(?:timed)?wait)"
)


def call_probes(
    binary: Binary, numbered: Iterable[tuple[int, Function]], returns: bool, unwinds: bool
) -> list[Probe]:
    """`returns`: the host allows return probes. `unwinds`: the process has C++'s runtime."""
    tags: defaultdict[int, int] = defaultdict(int)
    sites: dict[int, Site] = {}
    followed: dict[int, Site] = {}
    for number, function in numbered:
        entry = function.entry_apart
        exits = {way_out.site.offset: way_out for way_out in function.exits or ()}
        tags[entry.offset] |= number | ENTERS | (LOOPS if function.reentered else 0)
        sites[entry.offset] = entry
        for offset, way_out in exits.items():
            if returns and function.paired and _can_follow(way_out, unwinds):
                followed[offset] = way_out.site
            elif offset not in sites or sites[offset].condition == way_out.site.condition:
                tags[offset] |= LEAVES | (CUTS if way_out.tail_call else 0)
                sites.setdefault(offset, way_out.site)
    return [
        *(Probe(_PROGRAM, binary, site, LEAVES, returning=True) for site in followed.values()),
        *(Probe(_PROGRAM, binary, sites[offset], tag) for offset, tag in tags.items()),
    ]


def _can_follow(way_out: Exit, unwinds: bool) -> bool:
    name = way_out.imported
    harmless = _PLAIN.fullmatch(name) or (not unwinds and _CANCELLABLE.fullmatch(name))
    return bool(harmless) and way_out.site.condition is None
