"""A coroutine's first frame is a root. A stack that is cut short is truncated, wherever it lies."""

import shlex
import shutil
import sys
from itertools import product

import pytest

from tests import needs, profiling

FLAGS = [*profiling.CPU_ONLY, "--hz", "999"]
BODY = ("entry", "middle", "inner", "spin")
ROOTS = {
    "makecontext": ("__start_context",),
    "thread": ("__start_context",),
    "inframe": ("__start_context",),
    "null": (),
    "poison": (),
    "data": (),
    "function": (),
    "call": ("call_on",),
    "trampoline": (),
}
BUILDS = {"plain": [], "fp": ["-fno-omit-frame-pointer"], "static": ["-static"]}
DAMAGED = list(product(("none", "thread", "null", "deep"), ("zeroed", "junk")))
GREENLETS = """
import time, greenlet
def checksum():
    end = time.process_time() + 0.01
    while time.process_time() < end: sum(range(20000))
def serve():
    for _ in range(10): checksum(); main.switch()
def resume(depth, other):  # At another depth each time, which overwrites the frames of its start.
    list(map(resume, [depth - 1], [other])) if depth else other.switch()
main, others = greenlet.getcurrent(), [greenlet.greenlet(serve) for _ in range(3)]
for turn in range(33): resume(turn % 4, others[turn % 3])
"""


def run_copies(folder, commands, flags=FLAGS):
    """Each program is copied under its key, so that the process's name tells the stacks apart."""
    lines = [
        shlex.join(map(str, [shutil.copy(program, folder / name), *words]))
        for name, (program, *words) in commands.items()
    ]
    return profiling.run(folder / "run", ["sh", "-ec", "\n".join(lines)], flags)


def whole_way(stacks, function):
    """The one complete way to `function`. Samples that precede the tables may be truncated."""
    found = profiling.under(stacks, function)
    (way,) = {s[1 : s.index(function) + 1] for s in found if s[1] != "[truncated]"}
    return way


@pytest.fixture(scope="module", params=["auto", pytest.param("dwarf", marks=pytest.mark.long)])
def profile(request, build, tmp_path_factory):
    programs = {name: build("coroutines.c", "-pthread", *flags) for name, flags in BUILDS.items()}
    commands = {f"{b[:2]}-{start}": (programs[b], 0.08, start) for b in BUILDS for start in ROOTS}
    commands |= {f"{s}-{damage}": (programs["plain"], 0.06, s, damage) for s, damage in DAMAGED}
    folder = tmp_path_factory.mktemp("coroutines")
    return run_copies(folder, commands, [*FLAGS, "--unwind", request.param])


@pytest.mark.parametrize("start", ROOTS)
def test_a_first_frame_is_a_root_however_it_was_entered(profile, start):
    for name in BUILDS:
        assert whole_way(profile.under(f"{name[:2]}-{start}"), "spin") == (*ROOTS[start], *BODY)


def test_an_overwritten_return_address_is_no_root(profile):
    for start, damage in DAMAGED:
        stacks = profile.under(f"{start}-{damage}", "spin")
        assert {stack[1:4] for stack in stacks} == {("[truncated]", "inner", "spin")}
    assert profile.report["cpu"]["truncated"]["bad_return_address"]


@pytest.mark.parametrize(
    ("source", "library", "root"),
    [
        ("coroutines_boost.cc", "-lboost_context", "make_fcontext"),
        ("coroutines_st.c", "-lst", "st_thread_create"),
    ],
)
def test_libraries(build, tmp_path, source, library, root):
    profile = run_copies(tmp_path, {"program": [build(source, library), 0.3]})
    way = whole_way(profile.stacks, "spin")
    assert (way[0], *way[-2:]) == (root, "task", "spin")


@pytest.mark.parametrize(
    ("command", "function"),
    [
        (["php", "-r", "(new Fiber(function() { for ($i = 0; $i < 5e7; $i++); }))->start();"],
         "zend_call_function"),
        # Until Coro's table is loaded, walks are deferred, and those cannot confirm a root.
        (["perl", "-MCoro", "-e", "async { 1 while (times)[0] < 0.3 }->join;",
          "-e", "sub task { 1 while (times)[0] < 0.7 } async { task() }->join"], "main::task"),
        (["ruby", "-e", "def task = (1 while Process.times.utime < 1); Fiber.new { task }.resume"],
         "task"),
    ],
    ids=["php", "perl", "ruby"],
)  # fmt: skip
def test_interpreters_fibers(tmp_path, command, function):
    needs.tool(command[0])
    stacks = profiling.run(tmp_path / "run", command, FLAGS).under(function)
    apart = {stack: weight for stack, weight in stacks.items() if "main" not in stack}
    assert sum(apart.values()) > 0.7 * stacks.total()
    assert profiling.under(stacks, "[truncated]").total() < 0.05 * stacks.total()


def test_a_greenlet_does_not_get_the_frames_that_lie_above_it(tmp_path):
    profile = profiling.run(tmp_path / "run", [sys.executable, "-c", GREENLETS], FLAGS)
    way = whole_way(profile.stacks, "checksum")
    assert way == ("greenlet::UserGreenlet::inner_bootstrap", "serve", "checksum")
    assert profile.share("[truncated]", "checksum") < 0.05


@pytest.fixture(scope="module")
def frameless(build, tmp_path_factory):
    ways = ["direct", "between", "computed", "stub", "generated", "litter", "crowded"]
    commands = {way: (build("frameless.c"), 0.15, way) for way in ways}
    return run_copies(tmp_path_factory.mktemp("frameless"), commands)


def callers_of_generated_code(profile, process):
    """Those of the samples in the innermost loop."""
    stacks = profile.under(process)
    leaf = stacks.most_common(1)[0][0][-1]
    assert leaf.startswith("[anon]")
    return {stack[1:-1] for stack in stacks if stack[-1] == leaf}


@pytest.mark.parametrize("way", ["direct", "between", "computed", "stub", "generated"])
def test_an_outer_frames_pointer_is_not_followed_past_the_caller(frameless, way):
    assert callers_of_generated_code(frameless, way) == {("[truncated]",)}
    assert frameless.report["cpu"]["truncated"]["bad_frame_pointer"]


def test_old_return_addresses_among_locals_do_not_cut_a_stack(frameless):
    callers = callers_of_generated_code(frameless, "litter") - {("[truncated]",)}
    assert {(stack[0], *stack[-2:]) for stack in callers} == {("_start", "main", "over_litter")}


def test_a_frame_that_takes_too_long_to_search_is_not_believed(frameless):
    assert callers_of_generated_code(frameless, "crowded") == {("[truncated]",)}
