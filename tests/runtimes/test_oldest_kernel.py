"""The walkers on Linux 6.1."""

import pytest

from tests import needs, profiling
from tests.runtimes.interpreters import RUBIES, python
from tests.vm import guest

PYTHON = """
import time
def inner():
    while time.process_time() < 3: pass
def outer(): inner()
outer()
"""
RUBY = "def inner = (nil while Process.times.utime < 3); def outer = inner; outer"
SCRIPT = """
run() { name=$1; shift; ebpfprof run --no-web --max-overhead off -o /tmp/$name -- "$@"; }
run python "$0" -Sc "$1"
run ruby "$2" --disable-gems -e "$3"
cp /tmp/python /tmp/ruby $OUT
"""


@pytest.mark.long
@pytest.mark.timeout(700)
def test_python_and_ruby_have_their_frames(tmp_path):
    command = ["sh", "-ec", SCRIPT, python(11), PYTHON, needs.file(RUBIES["3.1"]), RUBY]
    result = guest.run("6.1", command, out=tmp_path, timeout=600)
    assert result.status == 0, result.stderr
    for name, outermost in (("python", "<module>"), ("ruby", "<main>")):
        profile = profiling.Profile(tmp_path / name)
        assert profile.share(outermost, "outer", "inner") > 0.4
        assert profile.complete > 0.95
