"""Reads what the processes and ETS tables of Erlang/OTP 25 and 27 take. It follows no terms."""

from collections.abc import Sequence

import numpy as np

from ebpfprof.runtimes.erlang.heap.binaries import Binaries
from ebpfprof.runtimes.erlang.heap.names import process_owners
from ebpfprof.runtimes.erlang.heap.processes import add_processes
from ebpfprof.runtimes.erlang.heap.tables import add_tables
from ebpfprof.runtimes.erlang.heap.tally import Tally
from ebpfprof.runtimes.erlang.heap.vm import Vm
from ebpfprof.worker.snapshot.heap import Heap
from ebpfprof.worker.snapshot.spans import Spans
from ebpfprof.worker.snapshot.target import Module, Target


def read_heaps(target: Target, module: Module, native: Sequence[Heap]) -> list[Heap]:
    """The heap has no spans, since its free memory is not told from the VM's other structures."""
    vm, tally = Vm(target, module), Tally(target.memory)
    binaries = Binaries(vm, tally)
    for addresses, rows, skipped in vm.processes():
        tally.skipped += skipped
        if len(rows):
            add_processes(vm, tally, binaries, process_owners(vm, tally, addresses, rows), rows)
            add_tables(vm, tally, binaries, rows)
    binaries.finish()
    target.problems += tally.problems()
    none = np.zeros(0, np.int64)
    return [
        Heap(
            name=f"Erlang/OTP {vm.release}",
            managed=True,
            spans=Spans.of(),
            addresses=none,
            sizes=none,
            types=none,
            type_table=[],
            moves=True,
            holders=tally.holders(),
        )
    ]
