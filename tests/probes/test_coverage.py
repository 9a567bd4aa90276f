"""The overhead that a collector reports each second."""

from dataclasses import dataclass

import pytest

from ebpfprof.probes.coverage import Coverage
from ebpfprof.stacks.journal import Journal
from ebpfprof.units import MILLISECOND


@dataclass(eq=False)
class Meter:
    cost: int
    basis: int


@pytest.mark.parametrize(("run_ms", "share"), [(20, 0.25), (9000, 0.02)])
def test_a_first_window_does_not_stand_for_a_whole_second(run_ms, share):
    journal = Journal(lambda record: None)
    meter = Meter(cost=5 * MILLISECOND, basis=20 * MILLISECOND)
    now = journal.start + run_ms * MILLISECOND
    assert Coverage("heap", journal).overhead([meter], now) == pytest.approx(share)
