import re
import subprocess
import sys

import pytest

from tests import needs
from tests.integration.kernel import unfit


def doctor(prefix=(), launcher=("-m", "ebpfprof")):
    """The exit status, each check's verdict, and the whole text."""
    command = [*prefix, sys.executable, *launcher, "doctor"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stderr == ""
    rows = re.findall(r"^(ok|FAILED|limited|untried) +(.+?)  ", result.stdout, re.MULTILINE)
    return result.returncode, {name: verdict for verdict, name in rows}, result.stdout


def test_root_tries_everything():
    needs.root()
    status, verdicts, text = doctor()
    assert status == 0
    assert verdicts["BPF programs"] == verdicts["other programs"] == verdicts["perf events"] == "ok"
    assert "untried" not in verdicts.values()
    assert "This host can profile" in text
    assert re.search(r"(?m)^ +Erlang with `\+JPperf map`$", text)


def test_without_root_it_says_what_it_could_not_try():
    status, verdicts, text = doctor(unfit.as_nobody())
    assert status == 0
    assert verdicts["kernel"] == verdicts["BTF"] == verdicts["libbpf"] == "ok"
    assert verdicts["BPF programs"] == verdicts["perf events"] == "untried"
    assert "sudo ebpfprof doctor" in text and "This host can profile" not in text


def test_every_failure_is_listed_with_its_remedy():
    status, verdicts, text = doctor([*unfit.without_btf(), *unfit.without_system_call(298)])
    assert status == 1
    assert {name for name in verdicts if verdicts[name] == "FAILED"} == {"BTF", "perf events"}
    assert verdicts["BPF programs"] == "untried"
    assert "CONFIG_DEBUG_INFO_BTF" in text and "seccomp" in text


@pytest.mark.parametrize("call", ["os.pidfd_open", "os.memfd_create", "signal.pidfd_send_signal"])
def test_a_python_without_a_system_call_is_refused_before_anything_starts(call, tmp_path):
    needs.root()
    launcher = ("-c", f"import os, signal; del {call}; from ebpfprof.cli.main import main; main()")
    command = [sys.executable, *launcher, "run", "-o", tmp_path / "out", "--", "echo", "started"]
    result = subprocess.run(command, capture_output=True, text=True)
    cause, remedy = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (125, "")
    assert call in cause and "distribution's Python" in remedy


def test_doctor_fails_such_a_python():
    launcher = ("-c", "import os; del os.pidfd_open; from ebpfprof.cli.main import main; main()")
    status, verdicts, _ = doctor(unfit.as_nobody(), launcher)
    assert (status, verdicts["Python"]) == (1, "FAILED")


def test_an_optional_check_fails_nothing():
    needs.root()
    launcher = (
        "from ebpfprof.cli import checks, main\n"
        "def attempt(): raise checks.UserError('No comet.', 'Wait for one.')\n"
        "checks.CHECKS.append(checks.Check('comet', attempt, optional=True))\n"
        "main.main()"
    )
    status, verdicts, text = doctor(launcher=("-c", launcher))
    assert (status, verdicts["comet"]) == (0, "limited")
    assert re.search(r"No comet\.\n +Wait for one\.", text)
