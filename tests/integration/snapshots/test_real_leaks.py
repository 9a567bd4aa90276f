"""Leaks from public trackers, each in the release that has it and in one that has the fix.

The releases come from pip's and npm's own configuration. Each program marks the line that
makes what leaks.
"""

import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests import needs, profiling
from tests.integration.snapshots.taking import PROGRAMS, ready

pytestmark = [pytest.mark.long, pytest.mark.timeout(300)]


class Case(NamedTuple):
    program: str
    leaking: str
    fixed: str
    type: str
    held_by: str | None = None
    """A part of the holder's path. None if the objects are lost."""
    has_line: bool = True
    """Otherwise no line need be named, but a wrong one must never be."""


CASES = [
    # https://github.com/aio-libs/multidict/issues/1117
    Case("multidict_create.py", "multidict==6.3.1", "multidict==6.3.2", "dict"),
    # https://github.com/aio-libs/multidict/issues/1131
    Case("multidict_items.py", "multidict==6.3.2", "multidict==6.4.3", "str"),
    # https://github.com/aio-libs/multidict/issues/1134
    Case("multidict_update.py", "multidict==6.3.2", "multidict==6.4.3", "int"),
    # https://github.com/aio-libs/multidict/issues/1232
    Case("multidict_pop.py", "multidict==6.6.3", "multidict==6.6.4", "PyMem block"),
    # https://github.com/aio-libs/multidict/pull/1284
    Case("multidict_default.py", "multidict==6.7.0", "multidict==6.7.1", "str"),
    # CVE-2026-32874, as in https://github.com/datahub-project/datahub/pull/16679
    Case("ujson_integers.py", "ujson==5.11.0", "ujson==5.12.0", "PyMem block"),
    # CVE-2026-44660, as in https://github.com/datahub-project/datahub/pull/17453
    Case("ujson_dump.py", "ujson==5.12.0", "ujson==5.12.1", "str"),
    # https://github.com/ultrajson/ultrajson/issues/631
    Case("ujson_default.py", "ujson==5.9.0", "ujson==5.12.1", "str"),
    # https://github.com/python-pillow/Pillow/issues/7694
    Case("pillow_text.py", "pillow==10.1.0", "pillow==10.2.0", "int"),
    # https://github.com/debug-js/debug/issues/678
    Case("debug_instances.cjs", "debug@4.1.1", "debug@4.3.1", "Function", "debug.instances", False),
    # https://github.com/avoidwork/tiny-lru/issues/134
    Case("tiny_lru.cjs", "tiny-lru@11.1.2", "tiny-lru@11.2.2", "Object", "cache", False),
    # https://github.com/ruby/ruby/pull/9414, in Debian 12's Ruby 3.1
    Case("graphemes.rb", "debian", "ruby34", "KB block"),
    # https://github.com/golang/go/issues/61542, in Debian 12's Go 1.19
    Case("tickers.go", "debian", "go", "chan", "timers", False),
]
each_case = pytest.mark.parametrize("case", CASES, ids=lambda case: case.program)


def runtime(folder, name):
    return needs.file(
        f"/usr/bin/{name}" if folder == "debian" else needs.TOOLS / folder / "bin" / name
    )


def installed(program, release, folder):
    """The command that runs a copy of the program, beside which the release is installed."""

    def run(*words):
        subprocess.run(words, cwd=folder, check=True)

    shutil.copytree(PROGRAMS / "real", folder)
    match program.rpartition(".")[2]:
        case "py":
            python = runtime("python312", "python3")
            run(python, "-m", "pip", "install", "--only-binary", ":all:", "--target", ".", release)
            return [python, folder / program]
        case "cjs":
            run(needs.tool("npm"), "install", "--ignore-scripts", "--prefix", ".", release)
            return [runtime("node22", "node"), folder / program]
        case "go":
            run(runtime(release, "go"), "build", "-o", "program", program)
            return [folder / "program"]
        case _:
            return [runtime(release, "ruby"), folder / program]


def growing(program, release, folder):
    needs.root()
    with ready(installed(program, release, folder / "service")) as target:
        result = profiling.ebpfprof("leaks", target.pid, "--no-web", "-o", folder / "profile")
    print(result.stdout)
    report = profiling.Profile(folder / "profile").report
    assert report["memory"], "no snapshot was taken"
    return [leak for leak in report["leaks"] if leak["verdict"] == "growing"]


def marked_line(program):
    lines = (PROGRAMS / "real" / program).read_text().splitlines()
    (number,) = (number for number, line in enumerate(lines, 1) if line.endswith(" leaks"))
    return f"{program}:{number}"


@each_case
def test_the_leak_is_found(case, tmp_path):
    (leak,) = growing(case.program, case.leaking, tmp_path)
    assert leak["type"].endswith(case.type)
    assert leak["reachable"] == bool(case.held_by)
    assert case.held_by in leak["held_by"] if case.held_by else leak["held_by"] is None
    if case.has_line or leak["line"]:
        frames = [f"{leak['file']}:{leak['line']}", *leak["callers"]]
        innermost = next((frame for frame in frames if case.program in frame), "")
        assert innermost.endswith(marked_line(case.program)), frames


@each_case
def test_the_fixed_release_is_clean(case, tmp_path):
    assert growing(case.program, case.fixed, tmp_path) == []
