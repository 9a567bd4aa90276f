"""Whose forks and execs the collector hears of."""

import subprocess
import sys
import time

import pytest

from ebpfprof.kernel import sideband
from ebpfprof.kernel.sideband import Forked, Named, Sideband
from ebpfprof.units import SECOND
from tests import needs, profiling

NAPS = """
import os, time
print(flush=True)
for _ in range(int(input())):
    time.sleep(2e-5)
print(flush=True)
input()
os.execv("/bin/true", ["true"])
"""


@pytest.mark.parametrize(("naps", "hears_all"), [(0, False), (15_000, True)])
def test_a_target_that_switches_often_loses_its_own_events(naps, hears_all):
    needs.root()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started([sys.executable, "-IS", "-c", NAPS], **pipes) as target:
        target.stdout.readline()  # Popen returns a moment before the kernel tells of the exec.
        news = Sideband()
        a_second_later = time.monotonic_ns() + SECOND
        news.follow([target.pid])
        print(naps, file=target.stdin, flush=True)
        target.stdout.readline()
        news.spare_busy_switchers(a_second_later)
        target.communicate("\n")
    with subprocess.Popen(["true"]) as stranger:
        pass
    execs = [item.pid for item in news.read(time.monotonic_ns()) if isinstance(item, Named)]
    news.unfollow()
    assert (execs.count(target.pid), execs.count(stranger.pid)) == (1, hears_all)


def test_what_two_events_tell_is_heard_once():
    fork, named = Forked(1, 8, 7, 8, 7), Named(3, 8, 8, "sh", True)
    told = [fork, fork._replace(time=2), named, named._replace(time=4), named._replace(name="ls")]
    assert list(sideband._once(told)) == [told[0], told[2], told[4]]
