"""A program that dies or goes wrong if --calls, --locks or a pool replaces a return address."""

import subprocess

import pytest

from tests import profiling
from tests.integration.harm import ROUNDS

SIGNALS, OBJECTS = 60, 80
PROMISE = '[[alloc]]\nfunction = "__pool_alloc"\nsize = "8"\nreturn_probe = true\n'


@pytest.mark.parametrize("arguments", [[], ["backtrace"]], ids=["signal stack", "backtrace"])
@pytest.mark.parametrize("probes", ["default", "calls", "locks", "promised pool"])
def test_it_ends_as_it_does_alone(build, tmp_path, probes, arguments):
    (declaration := tmp_path / "own.toml").write_text(PROMISE)
    flags = {
        "default": [],
        "calls": ["--calls", "nap"],
        "locks": [*profiling.CPU_ONLY, "--locks"],
        "promised pool": [*profiling.CPU_ONLY, "--pools", declaration],
    }[probes]
    command = [build("harm_interrupted_calls.c", "-pthread"), *arguments]
    alone = subprocess.run(command, capture_output=True, text=True, check=True)
    assert alone.stdout == f"{SIGNALS} signals, {OBJECTS} objects, 0 broken backtraces\n"
    for number in range(ROUNDS):
        profile = profiling.run(tmp_path / str(number), command, flags)
        assert profile.stdout == alone.stdout
        if probes == "calls":
            assert sum(row["timed"] for row in profile.report["calls"]) == SIGNALS + 20
        elif probes == "locks":
            held = profile.folded(profile="lock_held")
            assert profiling.under(held, "work") and profiling.under(held, "on_signal")
        elif probes == "promised pool":
            assert [row["live"] for row in profile.report["pools"]] == [OBJECTS]
