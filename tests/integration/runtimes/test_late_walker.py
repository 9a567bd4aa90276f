"""An attach loads only the walkers that its targets need. Later they may need another."""

import pytest

from tests import profiling
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import python, ruby

PYTHON = """
import time
def inner():
    while time.process_time() < 2: bytearray(100_000)
def outer(): inner()
outer()
"""


@pytest.mark.parametrize("first", ["shell", "ruby"])
def test_a_runtime_that_turns_up_later_gets_its_frames(first, tmp_path):
    waiting = {
        "shell": ["sh", "-c", 'echo; read line; exec "$@"', "sh"],
        "ruby": [ruby("3.1"), "-e", "puts; $stdout.flush; $stdin.gets; exec(*ARGV)"],
    }
    command = [*waiting[first], python(11), "-Sc", PYTHON]
    profile = scenes.once_attached(tmp_path / "profile", command, ["--hz", "1000"])
    assert profile.share("<module>", "outer", "inner") > 0.5
    assert profile.share("[lost]") == 0
    assert profiling.under(profile.folded(profile="alloc_space"), "outer", "inner").total() > 0
