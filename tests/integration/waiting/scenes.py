"""Profiles tests/programs/waits.c, which times its own waits."""

import json
import subprocess

import pytest

from tests import profiling

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}


def built(build, *flags, **how):
    return build("waits.c", "-g", "-fexceptions", "-pthread", *flags, **how)


def attach(path, program, seconds, scenes, flags):
    """The profile, with what the program says of itself as `truth`."""
    with profiling.started([program, seconds, *scenes.split()], **PIPES) as target:
        assert target.stdout.readline() == "ready\n"
        with profiling.attached(path, target.pid, flags=["--no-web", *flags]) as profile:
            profile.truth = json.loads(target.communicate("\n")[0])
            assert target.returncode == 0
            profile.process.wait()
    return profile


def near(expected):
    assert expected > 0
    return pytest.approx(expected, rel=0.1)


def weight(stacks, *functions):
    return profiling.under(stacks, *functions).total()


def table(profile, name):
    return json.loads(profiling.ebpfprof("report", profile.path, "--json", "--table", name).stdout)[
        name
    ]


def summed(rows, thread, column):
    return sum(row[column] for row in rows if row["thread"] == thread)
