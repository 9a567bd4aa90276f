"""The one budget, against a fake clock."""

import pytest

from ebpfprof.capture.budget import AIM, PRIORITY, Budget
from ebpfprof.common.units import MILLISECOND, SECOND

STEP = 50 * MILLISECOND


class World:
    """A target that would use `load` cores alone, and pays for whatever is charged."""

    def __init__(self, limit=0.03, idle_share=0.0):
        self.now = self.own = self.paid = 0
        self.budget = Budget(limit, idle_share, lambda: self.now)
        self.allowances = {}

    def run(self, seconds, load, greedy=(), fixed=None):
        """A greedy collector spends 1 ms whenever it has credit. `fixed` are shares of the load."""
        for name in greedy:
            self.allowances.setdefault(name, self.budget.allowance(name))
        for _ in range(round(seconds * SECOND / STEP)):
            own, paid = round(load * STEP), 0
            for name, share in (fixed or {}).items():
                self.budget.charge(name, share * own)
                paid += round(share * own)
            for allowance in (self.allowances[name] for name in greedy):
                while allowance.credit > 0:
                    allowance.charge(MILLISECOND)
                    paid += MILLISECOND
            self.now, self.own, self.paid = self.now + STEP, self.own + own, self.paid + paid
            self.budget.advance(own + paid)
            for allowance in self.allowances.values():
                allowance.refill()


@pytest.mark.parametrize("load", [0.01, 0.25, 1, 16])
@pytest.mark.parametrize("greedy", [["heap"], ["page_faults", "heap"], PRIORITY[2:]])
def test_all_collectors_together_keep_to_the_limit_and_show_what_was_paid(load, greedy):
    world = World()
    world.run(600, load, greedy, {"tracking": 0.002, "cpu": 0.004})
    paid = world.paid / world.own
    assert 0.02 < paid <= 0.03
    assert sum(world.budget.spent_in_all.values()) == pytest.approx(paid, rel=1e-3)


def test_an_idle_target_earns_nothing():
    world = World()
    world.run(60, 0, ["page_faults", "heap"])
    assert world.paid == 0 and world.budget.spent_in_all == {}


def test_a_target_that_works_in_bursts_is_not_charged_for_its_pauses():
    world = World()
    for _ in range(20):
        world.run(0.5, 1, ["heap"])
        world.run(5, 0, ["heap"])
    assert world.paid / world.own == pytest.approx(AIM * 0.03, rel=0.05)


def test_a_hunt_for_leaks_gets_one_share_of_a_core_for_all_its_processes():
    world = World(idle_share=0.01)
    heaps = [world.budget.allowance("heap", pid, lambda: 0) for pid in (1, 2, 3, 4)]
    other = world.budget.allowance("gc", 1, lambda: 0)
    world.now += SECOND
    for allowance in (*heaps, other):
        allowance.refill()
    assert sum(heap.credit for heap in heaps) == pytest.approx(10 * MILLISECOND)
    assert other.credit == 0


def test_earlier_collectors_come_first_but_the_greedy_ones_leave_room():
    world = World()
    world.run(120, 1, ["off_cpu", "page_faults", "heap"], {"gc": 0.007})
    spent = world.budget.spent_in_all
    assert spent["off_cpu"] == pytest.approx(0.01, abs=0.001)
    assert spent["page_faults"] <= 0.03 / 4 and spent["heap"] > 0.002


def test_a_dear_start_of_tracking_does_not_starve_the_sampler():
    world = World(limit=0.005)
    world.budget.charge("tracking", 2 * MILLISECOND)
    world.run(0.2, 1)
    assert world.budget.share_of("cpu") == pytest.approx(AIM * 0.005 * 11 / 12)


def test_a_process_is_left_what_its_own_probes_leave():
    world = World()
    gc = world.budget.allowance("gc", 1, lambda: world.now)
    gc.charge(0.02 * SECOND)
    world.now += round(1.02 * SECOND)
    gc.refill()
    world.budget.advance(100 * SECOND)
    assert world.budget.share_of("heap", 1) == pytest.approx(AIM * 0.03 - 0.02)
    assert world.budget.share_of("heap", 2) == pytest.approx(AIM * 0.03, abs=0.001)


def test_debt_is_repaid_in_full_and_savings_are_bounded():
    world = World()
    heap = world.allowances["heap"] = world.budget.allowance("heap")
    world.run(100, 1)
    assert heap.credit == AIM * 0.03 * SECOND
    heap.credit = -270 * MILLISECOND
    world.run(9.9, 1)
    assert heap.credit < 0
    world.run(0.2, 1)
    assert heap.credit > 0


@pytest.mark.parametrize("others", [0, 0.015])
def test_costs_that_come_all_at_once_get_a_third_of_the_budget(others):
    world = World()
    heap = world.allowances["heap"] = world.budget.allowance("heap")
    for _ in range(4000):
        world.run(0.05, 1, fixed={"gc": others})
        if heap.credit > 0:
            heap.charge(MILLISECOND)
            heap.slow_down_after(MILLISECOND)
    assert world.budget.spent_in_all["heap"] == pytest.approx(AIM * 0.03 / 3, rel=0.05)


def test_without_a_limit_costs_are_still_shown():
    world = World(limit=None)
    world.run(10, 1, fixed={"heap": 1.5})
    assert world.budget.share_of("heap") is None
    assert world.budget.spent_in_all["heap"] == pytest.approx(1.5)
