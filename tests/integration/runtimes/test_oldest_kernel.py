"""The walkers on Linux 6.1."""

import pytest

from tests import needs, profiling
from tests.integration.runtimes.interpreters import RUBIES, perl, python
from tests.vm import guest

# Starting takes seconds under emulation, so the work is timed from its own start.
PYTHON = """
import time
def inner(end):
    while time.process_time() < end: sum(range(1000))
def outer(): inner(2 * time.process_time() + 2)
outer()
"""
RUBY = """
def inner(finish) = (i = 0; i += 1 while i % 1000 > 0 || Process.times.utime < finish)
def outer = inner(Process.times.then { 2 * _1.utime + _1.stime } + 2)
outer
"""
PERL = """
sub inner { my $i; 1 while ++$i % 1000 || (times)[0] < $_[0] }
sub outer { inner(2 * (times)[0] + (times)[1] + 2) }
outer()
"""
SCRIPT = f"""
flags="--no-web {" ".join(profiling.CPU_ONLY)}"
ebpfprof run $flags -o /tmp/python -- "$0" -Sc "$1"
ebpfprof run $flags -o /tmp/ruby -- "$2" --disable-gems -e "$3"
ebpfprof run $flags -o /tmp/perl -- "$4" -e "$5"
cp /tmp/python /tmp/ruby /tmp/perl $OUT
"""


@pytest.mark.long
@pytest.mark.timeout(700)
def test_the_interpreters_have_their_frames(tmp_path):
    command = ["sh", "-ec", SCRIPT, python(11), PYTHON, needs.file(RUBIES["3.1"]), RUBY]
    command += [perl("5.36"), PERL]
    result = guest.run("6.1", command, out=tmp_path, timeout=600)
    assert result.status == 0, result.stderr
    ways = {
        "python": ("<module>", "outer", "inner"),
        "ruby": ("<main>", "outer", "inner"),
        "perl": ("(main)", "main::outer", "main::inner"),
    }
    for name, way in ways.items():
        profile = profiling.Profile(tmp_path / name)
        assert profile.share(*way) > 0.4
        assert profile.complete > 0.95
