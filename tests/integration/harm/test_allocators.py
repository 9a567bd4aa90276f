"""Programs that die or go wrong if a return address is replaced while they allocate."""

import subprocess

import pytest

from tests import profiling
from tests.integration.harm import ROUNDS
from tests.integration.heap.programs import FLAGS

PROGRAMS = {
    "signal stack": ("harm_signal_stack.c", FLAGS, []),
    "backtrace in a handler": ("harm_signal_stack.c", FLAGS, ["backtrace"]),
    "backtrace in malloc": ("harm_tracing_allocator.c", FLAGS, []),
    "suppressions": (
        "harm_suppressed_leak.c",
        ("-O0", "-fsanitize=address", "-static-libasan"),
        [],
    ),
}


@pytest.mark.parametrize("flags", [(), ("--heap", "exact")], ids=["default", "exact"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_it_ends_as_it_does_alone(build, tmp_path, name, flags):
    source, options, arguments = PROGRAMS[name]
    command = [build(source, *options), *arguments]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    for number in range(ROUNDS):
        profile = profiling.run(tmp_path / str(number), command, flags)
        assert profile.stdout == alone.stdout
        if flags:
            assert profile.report["heap"]["allocs"] >= 10
