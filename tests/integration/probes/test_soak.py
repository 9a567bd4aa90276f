"""Probe cycling and kill -9, on Debian's kernels: see soak.py. A kernel warning fails the run."""

import json

import pytest

from tests.vm import guest

pytestmark = pytest.mark.timeout(7200)


@pytest.mark.parametrize(
    ("series", "rounds"),
    [
        ("6.1", 3),
        pytest.param("6.1", 200, marks=pytest.mark.long),
        pytest.param("6.12", 200, marks=pytest.mark.long),
    ],
)
def test_nothing_is_harmed_or_left_behind(build, series, rounds):
    command = [
        "python",
        "-m",
        "tests.integration.probes.soak",
        build("probed.c", "-pthread"),
        rounds,
    ]
    result = guest.run(series, command, timeout=400 + 30 * rounds)
    assert result.status == 0, result.stdout + result.stderr
    assert json.loads(result.stdout.splitlines()[-1])["rounds"] == rounds
