"""Walks Perl at every instruction of its calls, returns and exceptions."""

import itertools
import subprocess
from collections import Counter

import pytest

from ebpfprof.recording.model import UnwindStatus
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.frozen import ptrace
from tests.frozen.case import Case
from tests.frozen.freeze import live
from tests.frozen.replay import compile_walk, replaying
from tests.integration.runtimes.interpreters import PERLS, perl
from tests.integration.runtimes.perl_builds import extension_for

SCRIPT = PROGRAMS / "steps.pl"
GETPPID = 110
# For each place: the code that it belongs to, and the code that it may call.
PLACES = {
    (str(SCRIPT), number): (names[0].split("|"), names[1:])
    for number, line in enumerate(SCRIPT.read_text().splitlines(), 1)
    if (names := line.partition("  # ")[2].split())
} | {("text", 1): (["(eval)"], ["main::leaf"])}


def stacks_while_stepping(command, folder, stride):
    """Counts whether the walk went wrong, with Perl's frames, root first."""
    pipes, found = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}, Counter()
    with profiling.started(command, **pipes) as target:
        target.stdout.readline()
        with (
            ptrace.traced(pid := target.pid),
            live(pid, Case([], [])) as process,
            replaying(process, compile_walk(folder)) as replay,
        ):
            print(file=target.stdin, flush=True)
            steps = itertools.count()
            while (thread := ptrace.thread(pid, pid)).registers["syscall_number"] != GETPPID:
                if next(steps) % stride == 0:
                    frames, status = replay.walk(thread)
                    failed = status == UnwindStatus.RUNTIME_ERROR or misplaces_xs(frames)
                    found[failed, *(f.symbols[0] for f in frames[::-1] if not f.is_native)] += 1
                ptrace.step(pid)
    return found


def misplaces_xs(frames):
    """Only `round` calls XS functions."""
    names = [symbol.function for frame in frames for symbol in frame.symbols]
    names = [name for name in names if name.startswith(("xs_", "main::"))]
    pairs = itertools.pairwise(names)
    return any(callee.startswith("xs_") and caller != "main::round" for callee, caller in pairs)


def function(symbol):
    return symbol.function.partition("[")[0]


def is_true(stack):
    """An eval that is being compiled has a file of its own until its first line is read."""
    if stack and stack[-1].function == "(eval)" and stack[-1].file != str(SCRIPT):
        stack = (*stack[:-1], type(stack[-1])("(eval)", "text", 1))
    places = [PLACES.get((symbol.file, symbol.line), ([], [])) for symbol in stack]
    owned = all(
        function(symbol) in owners for symbol, (owners, _) in zip(stack, places, strict=True)
    )
    called = all(
        function(symbol) in calls for symbol, (_, calls) in zip(stack[1:], places, strict=False)
    )
    return owned and called and [symbol.function for symbol in stack[:1]] == ["(main)"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("version", "stride"),
    [("5.36", 23), *(pytest.param(each, 1, marks=pytest.mark.long) for each in PERLS)],
)
def test_no_instruction_shows_a_false_frame(version, stride, tmp_path, monkeypatch):
    needs.root()
    monkeypatch.setenv("EBPFPROF_CACHE_DIR", str(tmp_path))
    command = [perl(version), SCRIPT, extension_for(perl(version), tmp_path)]
    found = stacks_while_stepping(command, tmp_path, stride)
    assert [stack for failed, *stack in found if failed or not is_true(stack)] == []
    seen = {function(symbol) for _, *stack in found for symbol in stack}
    assert seen == {owner for owners, _ in PLACES.values() for owner in owners}
