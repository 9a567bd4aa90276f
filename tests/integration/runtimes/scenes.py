"""What the profiles of tests/programs/scenes.py and scenes.rb must both show."""

import itertools
import json
import re
import subprocess

from elftools.elf.elffile import ELFFile

from tests import profiling

HZ = 8000
SPLIT_SECONDS = 1.4
FLAGS = [*profiling.CPU_ONLY, "--hz", str(HZ)]


def follows(stack, *frames):
    """The stack holds these frames, with nothing between them."""
    return any(stack[at : at + len(frames)] == frames for at in range(len(stack)))


def always(profile, *frames, stacks=None):
    """The last of these frames was sampled, and only ever right under the others."""
    found = profiling.under(stacks or profile.stacks, frames[-1])
    assert found.total() > 10 * 10**9 / HZ, frames
    assert [stack for stack in found if not follows(stack, *frames)] == []


def check_split(profile):
    major, minor = (profile.under("main", "split", name, "spin") for name in ("major", "minor"))
    both = major.total() + minor.total()
    assert both >= 10_000 * 10**9 / HZ
    assert abs(major.total() / both - 0.75) < 0.03
    assert abs(major.total() / both - json.loads(profile.stdout)["major"]) < 0.03
    always(profile, "main", "split", "major")


def check_lines(profile, script):
    numbered = enumerate(script.read_text().splitlines(), 1)
    place = {
        name: f"{name} ({script}:{number})"
        for number, line in numbered
        for name in re.findall(r"# line: (\w+)", line)
    }
    path = [place[name] for name in ("main", "split", "major", "spin")]
    right = profiling.under(profile.lines, *path).total()
    assert right > 0.8 * profile.under("major").total()


def check_churn(profile):
    made = set()
    for stack in profile.lines:
        for caller, callee in itertools.pairwise(stack):
            if callee.startswith("witness_"):
                number = int(re.match(r"made_(\d+) ", caller)[1])
                assert caller == f"made_{number} (<file {number}>:{number % 5 + 2})"
                assert callee.startswith(f"witness_{number % 5} ")
                made.add(number)
    # A function that took another's name would leave its own out.
    assert len(made) > 300


def check_kernel_frames(profile):
    stacks = profile.under("main", "in_the_kernel")
    in_kernel = sum(weight for stack, weight in stacks.items() if stack[-1].endswith("_[k]"))
    assert in_kernel > 0.5 * stacks.total() > 0


def check_recursion(profile):
    deepest = profile.under("recurse", "spin")
    assert deepest and all(stack.count("recurse") == 151 for stack in deepest)
    assert profile.under("[truncated]", "recurse", "spin").total() == 0


def check_refused(profile, runtime, why, functions):
    (entry,) = profile.report["runtimes"]
    assert (entry["runtime"], entry["observed"]) == (runtime, False)
    assert why in entry["reason"] and "native frames only" in entry["reason"]
    assert profile.report["notices"].count(entry["reason"]) == 1
    assert profile.report["cpu"]["samples"] > 100
    assert not functions & {frame for stack in profile.stacks for frame in stack}


def take(path, command, how=profiling.run):
    profile = how(path, command, FLAGS)
    profile.lines = profile.folded("--lines")
    return profile


def once_attached(path, command, flags):
    """As `profiling.run`, for a command that `run` cannot prepare for. It must print a line and
    then read one."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started(command, **pipes) as target:
        target.stdout.readline()
        with profiling.attached(path, target.pid, flags=[*flags, "--no-web"]) as profile:
            output, _ = target.communicate("\n")
            profile.process.wait()
    assert target.returncode == 0
    return profiling.Profile(path, output)


def patched(source, copy, symbol, offset, data):
    """A copy of a binary with other bytes in one of its variables."""
    with open(source, "rb") as file:
        elf = ELFFile(file)
        address = elf.get_section_by_name(".dynsym").get_symbol_by_name(symbol)[0]["st_value"]
        at = next(elf.address_offsets(address + offset))
    contents = bytearray(source.read_bytes())
    contents[at : at + len(data)] = data
    copy.write_bytes(contents)
    copy.chmod(0o755)
    return copy
