"""A later release may add to these, and may remove nothing."""

import json

import pytest

from tests import profiling
from tests.contract.interface import PARTS, RECORDING, RELEASED

TOTALS = {
    "cpu": 6_060_606_000,
    "alloc_space": 257_033_600,
    "alloc_objects": 7897,
    "inuse_space": 2_028_032,
    "inuse_objects": 3961,
    "page_faults": 637,
}


@pytest.mark.parametrize("part", PARTS)
def test_nothing_that_was_released_is_gone(part):
    released = set(json.loads(RELEASED.read_text())[part])
    assert released
    assert not released - set(PARTS[part]())


def test_a_recording_of_format_1_opens_whole():
    """It is 20 s of `ebpfprof demo`."""
    profile = profiling.Profile(RECORDING)
    assert {name: profile.folded(profile=name).total() for name in TOTALS} == TOTALS
    assert (profile.report["cpu"]["samples"], profile.report["cpu"]["complete"]) == (600, 599)
    assert profile.share("bookshop", "_start", "main", "search_catalog", "edit_distance") > 0.5
    leak = profile.report["leaks"][0]
    assert (leak["verdict"], leak["function"], leak["line"]) == ("growing", "check_session", 77)
