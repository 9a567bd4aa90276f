"""The order in which breakpoints go in, and which of them stay."""

from types import SimpleNamespace

from ebpfprof.capture.probes.probe import Probe
from ebpfprof.capture.probes.quiet_probes import QuietProbes
from ebpfprof.worker.jobs.sites import Site

SECOND = 10**9
PROBES = tuple(Probe("enter", None, Site(n, n, True), rare=n >= 6) for n in range(9))


def arranged(quiet):
    return [
        [[probe.site.offset for probe in batch] for batch in part] for part in quiet.arrange(PROBES)
    ]


def with_hits(hits):
    return QuietProbes(SimpleNamespace(last_hit=lambda probe: hits.get(probe.site.offset, 0)))


def test_busy_probes_go_in_last_and_alone():
    quiet = with_hits({1: SECOND, 4: SECOND})
    untried = quiet.take_untried(PROBES)
    assert untried == list(PROBES[:6]) and not quiet.take_untried(PROBES)
    quiet.keep_unhit(untried)
    assert arranged(quiet) == [[[6, 7, 8], [0, 2, 3, 5]], [[1, 4]]]


def test_a_rare_probe_that_the_first_window_hits_is_cycled():
    quiet = with_hits({1: SECOND, 7: SECOND})
    quiet.review(PROBES, hits=1000)
    assert arranged(quiet) == [[[6, 8], [0, 2, 3, 4, 5]], [[1, 7]]]


def test_a_window_that_met_nothing_decides_nothing():
    quiet = with_hits({})
    for _ in range(3):
        quiet.review(PROBES, hits=0)
    assert arranged(quiet) == [[[6, 7, 8]], [[0, 1, 2, 3, 4, 5]]]


def test_only_a_quiet_probe_that_is_hit_now_is_evicted():
    quiet = with_hits({6: SECOND, 7: 2 * SECOND})
    assert not quiet.evict_busy(PROBES, last_hit=3 * SECOND)
    assert quiet.evict_busy(PROBES, last_hit=2 * SECOND)
    assert arranged(quiet)[0] == [[6, 8]]
