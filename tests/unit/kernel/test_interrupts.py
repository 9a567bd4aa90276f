"""The price of a timer's interrupt, from made-up readings of the clock."""

import itertools
import os

import pytest

from ebpfprof.capture.kernel import interrupts


@pytest.mark.parametrize(
    ("gaps", "expected"),
    [([1_000] * 490 + [9_000], 8_000), ([4_000_000], 0)],
    ids=["interrupts stand out", "a host so slow that two readings fill the time"],
)
def test_an_interrupt_is_what_the_long_gaps_add(monkeypatch, gaps, expected):
    clock = itertools.accumulate(itertools.cycle(gaps))
    monkeypatch.setattr(interrupts.perf, "open_event", lambda *_, **__: os.open("/", os.O_PATH))
    monkeypatch.setattr(interrupts.time, "thread_time_ns", lambda: next(clock))
    assert interrupts.interrupt_ns() == expected
