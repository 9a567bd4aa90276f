"""Rounds of attach, detach and kill -9 in a guest: see soak.py. A kernel warning fails the run."""

import json
import os
import shlex
import subprocess

import pytest

from tests import needs
from tests.conftest import PROGRAMS
from tests.integration.gc.observing import ocaml
from tests.integration.runtimes.go_programs import build_go
from tests.vm import guest

ROUNDS = int(os.environ.get("EBPFPROF_SOAK_ROUNDS", "200"))


def first_line(command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        line = process.stdout.readline()
        process.kill()
    return line.strip()


@pytest.mark.long
@pytest.mark.timeout(0)
@pytest.mark.parametrize("series", guest.CHOSEN)
def test_no_target_is_harmed_and_nothing_is_left(build, tmp_path, series):
    commands = {
        "c": [build("soak/trees.c", "-pthread")],
        "go": [build_go("current", "soak")],
        "python": [needs.file("/usr/bin/python3"), "-IS", PROGRAMS / "soak/trees.py"],
        "ocaml": [ocaml(tmp_path, 5, "trees.ml", (PROGRAMS / "soak/trees.ml").read_text())],
    }
    # The truth is what each computes here, unobserved.
    targets = [
        f"{name}={first_line(command)}={shlex.join(map(str, command))}"
        for name, command in commands.items()
    ]
    result = guest.run(
        series,
        ["python", "-m", "tests.vm.soak", ROUNDS, *targets],
        out=tmp_path,
        share=[command[0] for command in commands.values()],
        timeout=600 + 60 * ROUNDS,
    )
    assert result.status == 0, result.stdout + result.stderr
    seen = json.loads(result.stdout)
    # Two rounds in three keep their probes armed, and two in five end in good order.
    for name in commands:
        assert seen["armed"][name] >= ROUNDS // 8, seen
        assert seen["sampled"][name] >= ROUNDS // 12, seen
