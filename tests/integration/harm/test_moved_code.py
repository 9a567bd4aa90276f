"""A program that copies its code would take breakpoints along, and die of SIGTRAP."""

import json
import subprocess
import sys

import pytest

from tests import needs, profiling
from tests.integration.gc import churn
from tests.integration.harm import ROUNDS
from tests.movers import PRELOADED, SMALL, STATIC, mover

DEFAULT, EXACT, UNLIMITED = (), ("--heap", "exact"), ("--max-overhead", "off")
LARGE_PAGES = "--use-largepages=on"
long = pytest.mark.long

PYTHON_SUPERVISOR = """
import gc, json, os, subprocess, sys
print(flush=True)
for line in sys.stdin:
    gc.collect()
    command, variables = json.loads(line)
    child = subprocess.run(command, env=os.environ | variables, stdout=subprocess.DEVNULL)
    print(child.returncode, flush=True)
"""
NODE_SUPERVISOR = """
console.log();
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const [[program, ...words], variables] = JSON.parse(line);
  const how = { env: { ...process.env, ...variables }, stdio: "ignore" };
  const child = require("child_process").spawnSync(program, words, how);
  console.log(child.signal ?? String(child.status));
});
"""
COLLECTS = "import gc; [gc.collect() for _ in range(20)]"


def run_like_alone(tmp_path, command, flags=DEFAULT, env=None):
    command = list(map(str, command))
    assert subprocess.run(command, env=profiling.ENVIRONMENT | (env or {})).returncode == 0
    for number in range(ROUNDS):
        profile = profiling.run(tmp_path / f"p{number}", command, flags, env=env)
    return profile


def supervise(tmp_path, supervisor, children, flags=DEFAULT):
    """The first child of a kind meets a profiler that has yet to read its files; the rest not."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started(supervisor, **pipes) as parent:
        parent.stdout.readline()
        with profiling.attached(tmp_path / "p", parent.pid, flags=(*flags, "--no-web")) as profile:
            for command, variables in children * (ROUNDS + 2):
                print(
                    json.dumps([list(map(str, command)), variables]), file=parent.stdin, flush=True
                )
                assert parent.stdout.readline() == "0\n", command
    return profile


def notes(profile):
    return " ".join(profile.stderr.split() + profile.stdout.split())


@pytest.mark.parametrize("flags", [DEFAULT, pytest.param(UNLIMITED, marks=long)])
def test_node(tmp_path, flags):
    profile = run_like_alone(tmp_path, churn.node([LARGE_PAGES], 20, 0, 0.5), flags)
    churn.assert_not_observed(profile, "code to")
    assert profile.under("node::Start", "allocate")
    assert profile.report["heap"]["allocs"], "the C library has not moved"


@long
def test_node_that_is_told_in_other_ways(tmp_path):
    command = churn.node([], 5, 0)
    (tmp_path / "env").write_text(f"NODE_OPTIONS={LARGE_PAGES}\n")
    script = ["sh", "-c", 'exec node --expose-gc "$@"', "sh", LARGE_PAGES, *command[2:]]
    for number, (words, variables) in enumerate(
        [
            (command, {"NODE_OPTIONS": LARGE_PAGES}),
            (churn.node(["--use_largepages", "silent"], 5, 0), {}),
            (["env", "-u", "NODE_OPTIONS", *churn.node([f"--env-file={tmp_path}/env"], 5, 0)], {}),
            (script, {}),
        ]
    ):
        (folder := tmp_path / str(number)).mkdir()
        run_like_alone(folder, words, env=variables)


@pytest.mark.parametrize(
    ("variant", "when", "flags"),
    [
        (("-DREMAP", SMALL), "now", DEFAULT),
        (("-DCOPY_BACK", "-DRAW", *STATIC), "now", EXACT),
        (("-DCOPY_BACK", "-DHIDDEN"), "now", UNLIMITED),
        (("-DREMAP",), "forked", EXACT),
        pytest.param(("-DCOPY_BACK",), "late", EXACT, marks=long),
        pytest.param(("-DMEMFD", "-DGENERIC"), "late", UNLIMITED, marks=long),
        pytest.param(("-DREMAP", *STATIC), "late", DEFAULT, marks=long),
    ],
)
def test_a_server_with_its_own_allocator(build, tmp_path, variant, when, flags):
    profile = run_like_alone(tmp_path, [mover(build, *variant), when, 0.1], flags)
    assert "heap probes measure was not observed" in notes(profile)
    assert profile.report["heap"]["processes"] == []


def test_the_probes_of_a_wrapper_do_not_pass_for_those_of_its_program(build, tmp_path):
    profile = run_like_alone(tmp_path, ["nice", mover(build), "now", 0.3], EXACT)
    assert len(profile.report["heap"]["processes"]) <= 1, "only nice itself"


@long
def test_probes_outside_the_moved_part_work_and_survive_an_exec(build, tmp_path):
    command = [mover(build, "-DHIDDEN"), "again", 3.5]
    profile = run_like_alone(tmp_path, command, (*EXACT, "--calls", "stay", "--calls", "plan"))
    assert {row["function"] for row in profile.report["calls"]} == {"stay"}
    assert "calls probes measure was not observed in mover: it has moved" in notes(profile)


def test_a_large_program_is_probed_after_its_start_up(build, tmp_path):
    profile = profiling.run(tmp_path / "p", [mover(build, "-DHIDDEN"), "never", 2.5], EXACT)
    assert "not observed during the start-up of mover" in notes(profile)
    assert profile.report["heap"]["start_s"] >= 1
    assert [site["function"] for site in profile.report["heap"]["sites"]][:1] == ["plan"]


def test_the_user_can_vouch_for_a_program(build, tmp_path):
    command = [mover(build), "never", 0]
    profile = profiling.run(tmp_path / "p", command, EXACT, env={"EBPFPROF_CODE_STAYS": "1"})
    sites = {site["function"]: site["allocs"] for site in profile.report["heap"]["sites"]}
    assert sites["plan"] == 1


def test_a_preloaded_library_moves_python(build, tmp_path):
    preload = f"LD_PRELOAD={mover(build, '-DCOPY_BACK', *PRELOADED)}"
    profile = run_like_alone(tmp_path, ["env", preload, "/usr/bin/python3", "-c", COLLECTS])
    churn.assert_not_observed(profile, "code to")


def test_a_library_that_a_script_preloads_from_a_computed_path(build, tmp_path):
    script = 'LD_PRELOAD="$(realpath "$0")" exec /usr/bin/python3 -c "$1"'
    run_like_alone(tmp_path, ["sh", "-c", script, mover(build, *PRELOADED), COLLECTS])


@pytest.mark.parametrize("flags", [pytest.param(DEFAULT, marks=long), UNLIMITED])
def test_children_of_python(build, tmp_path, flags):
    preload = {"LD_PRELOAD": str(mover(build, *PRELOADED))}
    children = [
        ([sys.executable, "-c", COLLECTS], preload),
        ([mover(build), "now", 0.02], {}),
        ([mover(build, "-DCOPY_BACK", "-DHIDDEN"), "now", 0.02], {}),
    ]
    supervise(tmp_path, [sys.executable, "-c", PYTHON_SUPERVISOR], children, flags)


def test_children_of_node(tmp_path):
    children = [
        (churn.node([LARGE_PAGES], 3, 0), {}),
        (churn.node([], 3, 0), {"NODE_OPTIONS": LARGE_PAGES}),
        (churn.node([], 3, 0), {}),
    ]
    profile = supervise(tmp_path, [needs.tool("node"), "-e", NODE_SUPERVISOR], children)
    watched = {generation["pid"] for generation in profile.report["gc"]}
    assert 1 <= len(watched) <= 1 + (ROUNDS + 2), "the supervisor, and children without the flag"
