"""Whose forks and execs the collector hears of, and what the targets have to carry for that."""

import os
from types import SimpleNamespace

import pytest

from ebpfprof.capture.budget import Budget
from ebpfprof.capture.collectors.forks import forks_too_often
from ebpfprof.capture.kernel import sideband
from ebpfprof.capture.kernel.sideband import Exited, Forked, Named
from ebpfprof.capture.process.binaries import Binaries
from ebpfprof.capture.process.deferred import DEFERRAL_NS, DeferredProcesses
from ebpfprof.capture.process.images import Images
from ebpfprof.common.units import MILLISECOND, SECOND


def test_what_two_events_tell_is_heard_deduplicated():
    fork, named, end = Forked(1, 8, 7, 8, 7), Named(3, 8, 8, "sh", True), Exited(6, 8, 8)
    told = [fork, fork._replace(time=2), named, named._replace(time=4), named._replace(name="ls")]
    assert list(sideband._deduplicated([*told, end, end])) == [told[0], told[2], told[4], end]


class Told:
    """A sideband that tells what a test has written."""

    def __init__(self, news):
        self.news = news

    def follow(self, tids):
        pass

    def read(self, now):
        told, self.news = self.news, []
        return told


@pytest.mark.parametrize(("apart", "woken"), [(MILLISECOND, 20), (SECOND // 10, 100)])
def test_of_a_swarm_only_the_first_and_the_lasting_children_get_images(apart, woken):
    shell, stranger, lasting, news = 7, 8, 9, []
    for number, pid in enumerate(range(100, 200), 1):
        at = number * apart
        news += [Forked(at, pid, shell, pid, shell), Named(at, pid, pid, "true", True)]
        news += [Exited(at, pid, pid), Forked(at, pid + 100, stranger, pid + 100, stranger)]
    news += [Forked(at, lasting, shell, lasting, shell), Named(at, lasting, lasting, "cc", True)]
    images = Images(
        Told(news), binaries := Binaries(), DeferredProcesses(system_wide=False, in_storms=True)
    )
    images.expect(shell, 0, [], "")
    images.catch_up(at + DEFERRAL_NS)
    assert {image.pid for image in images} == {shell, lasting, *range(100, 100 + woken)}
    assert images.current(lasting).name == "cc"
    assert images.at(199, at, at).name == "true"
    assert images.new_processes == 101
    ended = [pid for pid, _ in images.deferred.expire(at + 10 * SECOND)]
    assert ended == list(range(100 + woken, 199)) and not images.deferred.backlogs
    binaries.release_except(set())


@pytest.mark.parametrize(
    ("forks", "limit", "too_often"),
    [(10, 0.0001, False), (60, 0.03, False), (5000, 0.03, True), (5000, None, False)],
)
def test_only_a_process_in_a_loop_of_forks_is_spared_its_probes(forks, limit, too_often):
    processes = {os.getpid(): {"born": SECOND, "copies": forks}}
    bpf = SimpleNamespace(core=SimpleNamespace(maps={"processes": processes}))
    context = SimpleNamespace(bpf=bpf, budget=Budget(limit))
    assert forks_too_often(context, os.getpid(), 2 * SECOND) == too_often
