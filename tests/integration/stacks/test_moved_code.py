"""Code that a program has moved to other pages keeps its names and its unwind table."""

import subprocess

import pytest

from tests import needs, profiling
from tests.bookshop import wait_for_cpu
from tests.movers import STATIC, mover


def attach(path, command):
    with profiling.started(command, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(path, target.pid) as profile:
            wait_for_cpu(target.pid, 0.4)
    return profile


def assert_named(profile):
    assert profile.share("main", "plan", "grind") > 0.9
    assert profile.under("grind") == profile.under("_start", "main", "plan", "grind")


@pytest.mark.parametrize(
    "flags",
    [
        ("-DREMAP", "-Wl,-z,max-page-size=0x200000"),
        ("-DCOPY_BACK", "-fuse-ld=lld"),
        ("-DMEMFD", "-Wl,-z,noseparate-code"),
        pytest.param(("-DREMAP", *STATIC), marks=pytest.mark.long),
        pytest.param(("-DREMAP", "-fuse-ld=gold", "-no-pie"), marks=pytest.mark.long),
    ],
)
def test_before_attaching(build, tmp_path, flags):
    assert_named(attach(tmp_path / "p", [mover(build, *flags), "now", 600]))


@pytest.mark.parametrize("technique", ["-DREMAP", "-DCOPY_BACK", "-DMEMFD"])
def test_while_it_is_profiled(build, tmp_path, technique):
    assert_named(profiling.run(tmp_path / "p", [mover(build, technique), "now", 0.5]))


def test_other_bytes_in_that_place_get_no_names(build, tmp_path):
    profile = attach(tmp_path / "p", [mover(build, "-DALTERED"), "now", 600])
    assert profile.stacks and not profile.under("grind")


@pytest.mark.long
def test_node(tmp_path):
    script = "console.log(); for (;;) JSON.stringify(process.versions)"
    profile = attach(tmp_path / "p", [needs.tool("node"), "--use-largepages=on", "-e", script])
    assert profile.share("node::Start", "v8::internal::JsonStringify") > 0.5
