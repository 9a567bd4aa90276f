"""The room for the instructions of all builds of runtimes is limited, and a daemon meets many."""

import contextlib
import os

import pytest

from ebpfprof.capture.collectors.gc.compiler import PointCompiler
from ebpfprof.capture.kernel.bpf import BpfObject
from ebpfprof.capture.process.binaries import Binary
from ebpfprof.capture.runtimes.gc import events
from ebpfprof.capture.runtimes.gc.observer import Location
from ebpfprof.capture.runtimes.gc.values import symbol
from tests import needs

ROOM_FOR = 3


@pytest.fixture
def place():
    """Gives a new binary that reads its heap's size at an address, and what BPF would run now."""
    needs.root()
    with contextlib.ExitStack() as cleanup:
        bpf = BpfObject(
            "gc", {}, {}, entries={"gc_code": 3 * ROOM_FOR}, wanted=lambda program: False
        )
        cleanup.callback(bpf.close)
        code = PointCompiler(bpf)

        def place_point(address):
            binary = Binary(address, "program", os.open(__file__, os.O_RDONLY))
            cleanup.callback(binary.close)
            point = Location((None,)).emits(events.heap(symbol(address).load()))
            (probe,) = code.probes([point], binary, 0)
            return binary, lambda: bpf.maps["gc_code"].get(probe.tag & 0xFFFF)["operand"]

        yield place_point


def test_programs_that_are_gone_leave_room_and_others_keep_theirs(place):
    (gone, _), (_, twin_reads), (_, other_reads) = place(1), place(1), place(2)
    gone.close()
    for address in range(3, 10 * ROOM_FOR):
        binary, reads = place(address)
        assert (twin_reads(), other_reads(), reads()) == (1, 2, address)
        binary.close()


def test_programs_that_are_all_there_are_not_overwritten(place):
    for address in range(ROOM_FOR):
        place(address)
    with pytest.raises(OverflowError):
        place(ROOM_FOR)
