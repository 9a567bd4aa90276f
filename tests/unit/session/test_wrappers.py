"""Which program a command is taken to start."""

import os

import pytest

from ebpfprof.capture.process.wrappers import Launch

SCRIPT = """#!/bin/sh -e
# It doesn't build anything.
export HERE=$(dirname "$0") NAME="`basename $0`"
if [ -n "$DEBUG" ]; then set -x; fi
cd bin
PROGRAM=./app
LD_PRELOAD=$PROGRAM.so exec nice -n 5 \\
    "$PROGRAM" "$@" >log 2>&1
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bin").mkdir()
    for name, text in {"bin/app": "", "start": SCRIPT, "tool": "#!/usr/bin/env app\n"}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    return lambda *command: Launch(command, {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})


@pytest.mark.parametrize(
    ("command", "preload"),
    [
        (["bin/app", "sh"], None),
        (["./tool"], None),
        (["./start"], "./app.so"),
        (["/bin/bash", "start"], "./app.so"),
        (["/usr/bin/env", "-u", "X", "LD_PRELOAD=a.so", "timeout", "5", "app", "true"], "a.so"),
        (["/bin/sh", "-ec", "ulimit -n 99; app -c 'one; two' && echo done"], None),
    ],
)
def test_wrappers_are_seen_through(launch, command, preload):
    found = launch(*command)
    assert os.path.samefile(found.program, "bin/app")
    assert found.variables.get("LD_PRELOAD") == preload


@pytest.mark.parametrize(
    "script",
    [
        "cp new bin/app && app",
        "app; cp new bin/app; exec app",
        'echo "$(cp new bin/app)"; app',
        "echo `cp new bin/app`; app",
        'echo "$(date && cp new bin/app)"; app',
        'echo "$(echo $(cp new bin/app))"; app',
        'echo "`date; cp new bin/app`"; app',
        "$BUILD; app",
        "echo # comment\ncp new bin/app; app",
        "app 'unclosed",
        "",
    ],
)
def test_a_script_that_might_rewrite_its_program_is_not(launch, script):
    assert launch("/bin/sh", "-c", script).program == "/bin/sh"


def test_the_arguments_of_a_program_that_is_not_found_are_no_programs(launch):
    assert launch("/usr/bin/env", "-i", "./deploy", "app").program == "/usr/bin/env"


def test_a_program_whose_name_starts_with_a_digit_is_no_option(launch):
    os.link("bin/app", "bin/7z")
    assert launch("/usr/bin/nice", "-n", "5", "7z", "bin/app").program.endswith("/7z")
