"""Stacks that other unwinders have got wrong, all taken in one run without frame pointers."""

import re
import shlex
import shutil
import subprocess

import pytest

from tests import needs, profiling

DWARF = [*profiling.CPU_ONLY, "--unwind", "dwarf", "--hz", "1999"]
SHAPES = ["signal", "noreturn", "vdso", "hole", "callback", "thread", "1000", "10000"]
BUILDS = {
    "static": ("gcc", "-static"),
    "nopie": ("gcc", "-no-pie"),
    "lld": ("gcc", "-fuse-ld=lld"),
    "clang": ("clang",),
    "debugframe": ("gcc", "-fno-asynchronous-unwind-tables"),
    "musl": ("musl-gcc",),
    "muslstatic": ("musl-gcc", "-static"),
}
PORTABLE = {"c": "callback", "t": "thread", "s": "signal"}
GDB_SCRIPT = """
frame = gdb.newest_frame()
while frame:
    if frame.type() != gdb.TAILCALL_FRAME:
        print("FRAME", frame.name(), frame.find_sal().line)
    frame = frame.older()
"""


@pytest.fixture(scope="module")
def commands(build, tmp_path_factory):
    """By process name. Each is a copy, so that the name tells the stacks apart."""
    folder = tmp_path_factory.mktemp("shapes")
    found = {shape: (build("shapes.c", "-g"), shape) for shape in SHAPES}
    for name, (compiler, *flags) in BUILDS.items():
        program = build("shapes.c", "-g", *flags, compiler=compiler)
        found |= {f"{name}-{letter}": (program, shape) for letter, shape in PORTABLE.items()}
    library = build(
        "plugin.c", "-shared", "-fPIC", "-DNAME=alpha", "-DFRAME=8", name="libplugin.so"
    )
    found["plt"] = (build("plt_loop.c", str(library)), "")
    found["plt-lld"] = (build("plt_loop.c", str(library), "-fuse-ld=lld"), "")
    return {
        name: [shutil.copy(program, folder / name), "0.25" if "plt" in name else "0.08", shape]
        for name, (program, shape) in found.items()
    }


@pytest.fixture(scope="module")
def profile(commands, tmp_path_factory):
    script = "\n".join(shlex.join(map(str, command)) for command in commands.values())
    return profiling.run(tmp_path_factory.mktemp("run") / "shapes", ["sh", "-ec", script], DWARF)


def in_mid_run(folder, *command):
    """For a check of every stack: none is taken in exec or exit, or before its table is loaded."""
    with profiling.started(command) as target:
        profiling.ebpfprof(
            "attach", target.pid, "-d", 0.3, "-o", folder / "run", "--no-web", *DWARF
        )
    return profiling.Profile(folder / "run")


def busy_stacks(stacks, process, function="spin"):
    """The distinct ways to `function` in one process."""
    ways = {
        stack[1 : stack.index(function) + 1]
        for stack in stacks
        if stack[0] == process and function in stack
    }
    assert ways, f"{process} was never seen in {function}"
    return ways


def only_stack(profile, process, function="spin"):
    (stack,) = busy_stacks(profile.stacks, process, function)
    return stack


def own_frames(stack):
    own = re.compile(
        r"main|sort|compare|inlined|realigned|spin|in_thread|take_signal|faults.*|handler"
    )
    return [frame for frame in stack if own.fullmatch(frame)]


@pytest.mark.parametrize("shape", ["signal", "altstack"])
def test_a_handlers_stack_goes_on_into_the_interrupted_code(build, tmp_path, shape):
    stack = only_stack(in_mid_run(tmp_path, build("shapes.c", "-g"), 60, shape), "shapes")
    assert stack[0] == "_start"
    assert stack[-6:] == (
        "main",
        "take_signal",
        "faults_at_once",
        "__restore_rt",
        "handler",
        "spin",
    )


def test_a_last_call_is_not_credited_to_the_next_function(profile):
    stack = only_stack(profile, "noreturn")
    assert (stack[0], *stack[-4:]) == ("_start", "main", "ends_in_call", "never_returns", "spin")


def test_the_vdso_unwinds(profile, commands, tmp_path):
    assert only_stack(profile, "vdso", "read_clock")[0] == "_start"
    in_clock = profile.under("vdso", "read_clock", "clock_gettime")
    deeper = [s for s in in_clock if s[-2] != "read_clock" and not s[-1].endswith("_[k]")]
    assert deeper
    steady = in_mid_run(tmp_path, commands["vdso"][0], 60, "vdso")
    assert steady.under("read_clock", "clock_gettime") and not steady.under("[truncated]")


@pytest.mark.parametrize("process", ["plt", "plt-lld"])
def test_the_plt_unwinds(profile, process):
    stack = only_stack(profile, process, "nothing@plt")
    assert (stack[0], *stack[-3:]) == ("_start", "main", "call_library", "nothing@plt")


def test_a_thousand_frames_are_complete(profile):
    stack = only_stack(profile, "1000")
    assert (stack[0], stack.count("recurse")) == ("_start", 1001)


def test_ten_thousand_frames_keep_their_leaf_end(profile):
    stacks = busy_stacks(profile.stacks, "10000")
    assert {stack[0] for stack in stacks} == {"[truncated]"}
    assert {frame for stack in stacks for frame in stack[1:-1]} == {"recurse"}
    assert len(profile.under("10000", "spin").most_common(1)[0][0]) > 1024
    assert profile.report["cpu"]["truncated"]["too_deep"] > 20


def test_a_page_that_is_not_resident_keeps_the_frames_below_it(profile, commands, tmp_path):
    steady = in_mid_run(tmp_path, commands["hole"][0], 60, "hole")
    for each in (profile, steady):
        assert only_stack(each, "hole") == ("[truncated]", "above_hole", "below_hole", "spin")
    assert steady.report["cpu"]["truncated"]["unreadable_stack"] > 20


@pytest.mark.parametrize("name", BUILDS)
def test_every_way_of_building_gives_the_same_frames(profile, name):
    for letter, shape in PORTABLE.items():
        stack = only_stack(profile, f"{name}-{letter}")
        assert stack[0] != "[truncated]"
        assert own_frames(stack) == own_frames(only_stack(profile, shape))


@pytest.mark.parametrize(
    "process", ["signal", "noreturn", "callback", "thread", "lld-c", "clang-t", "1000"]
)
def test_frames_and_lines_equal_gdbs(profile, commands, process, tmp_path):
    (tmp_path / "frames.py").write_text(GDB_SCRIPT)
    steps = ["set backtrace past-main", "handle SIGILL nostop", "break spin", "run"]
    gdb = [needs.tool("gdb"), "-nx", "-batch", *(word for s in steps for word in ("-ex", s))]
    gdb += ["-x", tmp_path / "frames.py", "--args", *commands[process]]
    output = subprocess.run(gdb, capture_output=True, text=True, check=True).stdout
    theirs = [line.split()[1:] for line in output.splitlines() if line.startswith("FRAME")][::-1]
    theirs = theirs[: [name for name, _ in theirs].index("spin")]

    names = only_stack(profile, process)[:-1]
    assert len(names) == len(theirs)
    for ours, (name, _) in zip(names, theirs, strict=True):
        # gdb prefers glibc's internal aliases, such as __GI___qsort_r and __libc_start_main_impl.
        assert ours.lstrip("_") in name
    placed = max(
        (s for s in profile.folded("--lines") if s[0] == process and len(s) > len(names) + 1),
        key=lambda stack: stack[len(names) + 1].startswith("spin "),
    )
    lines = [
        match[1] if (match := re.search(r":(\d+)\)?$", frame)) else "0" for frame in placed[1:]
    ]
    assert lines[: len(theirs)] == [line for _, line in theirs]


def test_three_million_rows_load(build, tmp_path):
    profile = profiling.run(tmp_path / "rows", [build("many_rows.c")], DWARF)
    stack = only_stack(profile, "many_rows")
    assert (stack[0], *stack[-4:]) == ("_start", "main", "among_rows", "busy", "spin")


def test_frame_pointers_are_followed_only_where_allowed(build, tmp_path):
    program = build("generated_code.c")
    auto = profiling.run(tmp_path / "auto", [program, 0.4])
    assert auto.share("_start", "main", "call_generated") > 0.8
    dwarf = in_mid_run(tmp_path, program, 60)
    assert dwarf.share("[truncated]") > 0.8
    assert set(dwarf.report["cpu"]["truncated"]) == {"no_unwind_info"}
