import os
import signal
import subprocess
import sys

import pytest

from ebpfprof import __version__
from tests.profiling import ebpfprof

# Adds a folder to the ebpfprof.cli package, so that a test can bring commands of its own.
LAUNCHER = """
import sys
import ebpfprof.cli
ebpfprof.cli.__path__.insert(0, sys.argv.pop(1))
from ebpfprof.cli.main import main
main()
"""
MODULE = """
import click, os, sys, time
from ebpfprof.common.errors import UserError

@click.command()
@click.option("--hz", type=int)
def command(hz):
    "A command of the test's."
    {body}
"""


@pytest.fixture
def command_line(tmp_path):
    def define(name, body):
        (tmp_path / f"{name}.py").write_text(MODULE.format(body=body))
        return [sys.executable, "-c", LAUNCHER, tmp_path, name]

    return define


def call(command, **settings):
    return subprocess.run(command, **{"capture_output": True, "text": True, **settings})


def test_version_is_the_projects():
    assert ebpfprof("--version").stdout == f"ebpfprof {__version__}\n"


def test_help_lists_commands_and_not_other_modules():
    result = ebpfprof()
    listed = result.stdout.split("Commands:\n")[1].split("\n\n")[0]
    names = {line.split()[0] for line in listed.splitlines()}
    assert result.returncode == 0
    assert names >= {"attach", "run", "report", "export", "serve", "doctor", "demo"}
    assert not names & {"main", "checks"}


def test_only_the_chosen_command_is_imported(command_line):
    modules = set(call(command_line("extra", "print(*sys.modules)")).stdout.split())
    ours = {name for name in modules if name.startswith("ebpfprof.cli.")}
    assert ours == {"ebpfprof.cli.main", "ebpfprof.cli.extra"}
    assert "numpy" not in modules


@pytest.mark.parametrize("name", ["nonesuch", "main", "../errors", "__init__"])
def test_unknown_command(name):
    result = ebpfprof(name, check=False)
    assert result.returncode == 2
    assert result.stderr.startswith(f"ebpfprof: No such command '{name}'.")
    assert len(result.stderr.splitlines()) == 2


def test_misspelt_command_gets_a_suggestion():
    assert "Did you mean 'doctor'?" in ebpfprof("docter", check=False).stderr


@pytest.mark.parametrize(("name", "status"), [("extra", 1), ("run", 125)])
def test_user_error_is_two_harmless_lines(command_line, name, status):
    result = call(command_line(name, r'raise UserError("No \x1b[2J\ncafé.", "Make one.")'))
    assert result.stderr == "ebpfprof: No \\x1b[2J\\ncafé.\nMake one.\n"
    assert (result.returncode, result.stdout) == (status, "")


@pytest.mark.parametrize(("name", "status"), [("extra", 2), ("run", 125)])
def test_usage_error_is_two_lines(command_line, name, status):
    result = call([*command_line(name, "pass"), "--hz", "fast"])
    cause, remedy = result.stderr.splitlines()
    assert "--hz" in cause and "fast" in cause
    assert remedy == f"See `ebpfprof {name} --help`."
    assert result.returncode == status


@pytest.mark.parametrize(("name", "status"), [("extra", 1), ("run", 125)])
def test_a_bug_keeps_its_traceback(command_line, name, status):
    result = call(command_line(name, "1 / 0"))
    assert result.returncode == status
    assert "ZeroDivisionError" in result.stderr


def test_a_command_chooses_its_status(command_line):
    assert call(command_line("run", "sys.exit(7)")).returncode == 7


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_broken_pipe_is_quiet(command_line, size):
    reader, writer = os.pipe()
    os.close(reader)
    command = command_line("extra", f"print('x' * {size})")
    result = call(command, capture_output=False, stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_full_disk_is_explained(command_line):
    with open("/dev/full", "w") as full:
        command = command_line("extra", "print('x')")
        result = call(command, capture_output=False, stdout=full, stderr=subprocess.PIPE)
    assert result.returncode == 1
    assert "No space left" in result.stderr and len(result.stderr.splitlines()) == 2


def test_ctrl_c_is_quiet(command_line):
    result = call(
        command_line("extra", "os.kill(os.getpid(), 2); time.sleep(60)"),
        # A shell starts background jobs with SIGINT ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert (result.returncode, result.stderr) == (130, "")


def test_numpy_starts_no_threads_and_the_callers_environment_is_kept(command_line):
    body = (
        "import numpy; from ebpfprof.cli.main import caller_environment; "
        "print(len(os.listdir('/proc/self/task')), caller_environment())"
    )
    environment = {b"OPENBLAS_NUM_THREADS": b"4", b"ODD": b"a=\xff\n", b"EMPTY": b""}
    assert call(command_line("extra", body), env=environment).stdout == f"1 {environment}\n"
