"""Threads' calls are scaled to their true numbers on a host with too few CPUs."""

import numpy as np
import pytest

from ebpfprof.capture.collectors.heap.own_time import Prices
from ebpfprof.capture.collectors.heap.scaling import ThreadScaler
from ebpfprof.capture.probes.probe import Window
from ebpfprof.common.units import MILLISECOND

PERIOD, TRAP, PROGRAM, WINDOWS = 100 * MILLISECOND, 1000, 1000, 30
MOMENT, COUNTS = (
    [(name, int) for name in ("time", "cpu", "sleeps")],
    [("inside", int), ("all", int)],
)
FIGURES = "tid hits head_ns tail_ns tail_sleeps gaps_ns programs_ns stepped stepped_ns bare bare_ns"
ROW = np.dtype(
    [
        *((name, int) for name in (*FIGURES.split(), "least_gap_ns")),
        *((name, MOMENT) for name in ("first", "last")),
        *((name, COUNTS) for name in ("thread_samples", "process_samples")),
    ]
)


def share_counted(met, load, hits=lambda _: 300, process_samples=(0, 0)):
    """Of the hits of a thread that computes for 1 µs between two, and is met by these windows."""
    pace, counted = ThreadScaler(), 0
    for number in range(1, WINDOWS + 1):
        start = number * PERIOD - MILLISECOND
        end = start + MILLISECOND
        rows = np.zeros(int(number in met), ROW)
        count, cpu = hits(number), round(load * start)
        rows["tid"], rows["hits"], rows["head_ns"], rows["tail_ns"] = 1, count, 5000, 1000
        rows["gaps_ns"] = (count - 1) * (1.1 * TRAP + 1000)
        rows["programs_ns"], rows["least_gap_ns"] = count * PROGRAM + 25_000, TRAP
        rows["first"], rows["last"] = (start + 5000, cpu, 0), (end, cpu + 1000 * count, 0)
        rows["process_samples"] = process_samples
        window = Window(None, number, end - PERIOD, start, end, end, 0, 0, continuous=False)
        scales = pace.scales(window, rows, round(load * PERIOD), Prices(TRAP, "glibc"))
        counted += sum(count * scale.likely for scale in scales.values())
    return counted * (1 + pace.take_arrears(end).get(1, 0)) / (load * end / 1000)


@pytest.mark.parametrize("met", [(5, 24, 29), (2, 6, 11, 15), range(1, 31, 3)])
def test_a_thread_that_waits_for_a_cpu_is_counted_for_all_its_cpu_time(met):
    assert share_counted(met, 0.15) == pytest.approx(1, abs=0.15)


def test_a_thread_that_has_a_cpu_and_is_not_met_was_doing_something_else():
    assert share_counted(range(4, 31, 4), 0.98) == pytest.approx(7 / 30, rel=0.15)


def test_a_slow_thread_is_not_taken_to_be_like_a_fast_one_beside_it():
    counted = share_counted(range(1, 31), 1, process_samples=(60, 100))
    assert counted == pytest.approx(1, abs=0.15)


def test_a_single_hit_does_not_set_the_pace():
    counted = share_counted((10, 20, 30), 0.15, lambda number: 1 if number == 20 else 300)
    assert counted == pytest.approx(1, abs=0.15)
