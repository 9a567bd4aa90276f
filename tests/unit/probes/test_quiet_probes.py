"""The order in which breakpoints go in, and which of them stay."""

from types import SimpleNamespace

from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.probes.quiet_probes import QuietProbes
from ebpfprof.worker.jobs.sites import Site

SECOND = 10**9
PROBES = tuple(Probe("enter", None, Site(n, n, True), rare=n >= 6) for n in range(9))


def arranged(residents):
    return [
        [[probe.site.offset for probe in alike] for alike in part]
        for part in residents.arrange(PROBES)
    ]


def with_hits(hits):
    return QuietProbes(SimpleNamespace(last_hit=lambda probe: hits.get(probe.site.offset, 0)))


def test_busy_probes_go_in_last_and_alone():
    residents = with_hits({1: SECOND, 4: SECOND})
    untried = residents.take_untried(PROBES)
    assert untried == list(PROBES[:6]) and not residents.take_untried(PROBES)
    residents.keep_unhit(untried)
    assert arranged(residents) == [[[6, 7, 8], [0, 2, 3, 5]], [[1, 4]]]


def test_a_rare_probe_that_the_first_window_hits_is_cycled():
    residents = with_hits({1: SECOND, 7: SECOND})
    residents.review(PROBES, hits=1000)
    assert arranged(residents) == [[[6, 8], [0, 2, 3, 4, 5]], [[1, 7]]]


def test_a_window_that_met_nothing_decides_nothing():
    residents = with_hits({})
    for _ in range(3):
        residents.review(PROBES, hits=0)
    assert arranged(residents) == [[[6, 7, 8]], [[0, 1, 2, 3, 4, 5]]]


def test_only_a_resident_that_is_hit_now_is_evicted():
    residents = with_hits({6: SECOND, 7: 2 * SECOND})
    assert not residents.evict_busy(PROBES, last_hit=3 * SECOND)
    assert residents.evict_busy(PROBES, last_hit=2 * SECOND)
    assert arranged(residents)[0] == [[6, 8]]
