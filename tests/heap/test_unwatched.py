"""Time for which no window stands is estimated from the CPU time in it."""

from unittest.mock import Mock

import numpy as np
import pytest

from ebpfprof.analysis.heap.accuracy import factors
from ebpfprof.collectors.heap.account import Account
from ebpfprof.collectors.heap.tallies import TALLY
from ebpfprof.probes.probe import Gap, Window
from ebpfprof.units import SECOND

NOBODY = np.zeros(0, [("tid", np.uint32), ("last", np.uint64, 3)])


class Clock:
    """Of a process that uses one core."""

    taken = 0

    def used_until(self, moment):
        return moment - self.taken

    def take(self, moment):
        used, self.taken = self.used_until(moment), moment
        return used


def stay_armed(account, number, since, start, end):
    """It allocates 1,000 bytes a second."""
    times = (second * SECOND for second in (since, start, end, end))
    window = Window(None, number, *times, 0, 0, continuous=since == start, ongoing=True)
    account.add_window(window)
    account.weigh(window, NOBODY, 1000)
    rows = np.zeros(1, TALLY)
    rows["window"], rows["low"], rows["scale"], rows["high"] = number, 1, 1, 1
    rows["blocks"], rows["bytes"] = end - start, 1000 * (end - start)
    account._estimate.add_tallies(rows)


@pytest.mark.parametrize("gap", ["between", "after"])
def test_a_gap_beside_probes_that_stayed_armed(gap):
    """As when a debugger holds them off for 30 s of 50."""
    account = Account(Mock(), None, Clock())
    stay_armed(account, 1, 0, 0, 10)
    if gap == "between":
        stay_armed(account, 2, 10, 40, 50)
    else:
        stay_armed(account, 1, 10, 10, 20)
        account.add_gap(Gap(None, 20 * SECOND, 50 * SECOND))
    total = 20_000 * (1 + account._estimate.settle(account._gap_cpu_ns))
    low, high = factors(account._estimate.margins(account._gap_cpu_ns)["bytes"])
    assert total == pytest.approx(50_000) and low < 0.5 and high > 2
