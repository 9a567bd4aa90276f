"""Finds the instructions that calls return to, where the end of a tail call can be seen."""

from collections import Counter
from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from ebpfprof.arch import ABI
from ebpfprof.arch.machine_code import Flow, machine_code
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.jobs.sites import Site
from ebpfprof.worker.sites.placement import site_at
from ebpfprof.worker.symbolize.plt import Plt
from ebpfprof.worker.symbolize.sources import SymbolSources

MOST_CALLERS = 64
"""The most return sites that are probed for one function."""
_MOST_DECODED_BYTES = 1 << 20


def return_sites(
    elf: ElfFile, sources: SymbolSources, own: dict[int, str], imports: Callable[[str], str | None]
) -> Iterator[tuple[str, Site]]:
    """Each with the callee's name. None that a jump leads to as well: that may be hot.

    `own` names the wanted functions of this file. `imports` names a symbol if that is wanted.
    """
    calls, plt, stubs, names = set[tuple[int, int]](), Plt(elf, sources), set[int](), dict(own)
    for chunk in elf.code_chunks():
        addresses, targets = (each.view(np.uint64) for each in machine_code().direct_calls(*chunk))
        for stub in set(np.unique(targets[plt.covers(targets)]).tolist()) - stubs:
            stubs.add(stub)
            if (symbol := plt.callee(stub).name) and (name := imports(symbol)):
                names[stub] = name
        kept = np.isin(targets, np.fromiter(names, np.uint64))
        calls.update(zip(addresses[kept].tolist(), targets[kept].tolist(), strict=True))
    functions = set(filter(None, (sources.extents.around(address) for address, _ in calls)))
    callers, room = Counter[int](), _MOST_DECODED_BYTES
    for start, end in sorted(functions, key=lambda each: (each[1] - each[0], each[0])):
        if (room := room - (end - start)) < 0:
            return
        body = machine_code().decode(elf.read(start, end - start), start)
        if any(instruction.flow is Flow.INVALID for instruction in body):
            continue
        joins = {instruction.target for instruction in body}
        for call, after in pairwise(body):
            if (call.address, call.target) not in calls or after.address in joins:
                continue
            site = site_at(elf, after, sp_moved=-ABI.return_address_bytes)
            if site and callers[call.target] < MOST_CALLERS:
                callers[call.target] += 1
                yield names[call.target], site
