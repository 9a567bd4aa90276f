"""`leaks -- CMD` and `leaks --fail`."""

import json
import os
import select
import subprocess

import pytest

from tests import needs, profiling
from tests.integration.heap import programs

# One child ignores SIGTERM and has left the session and its parent. The fifo tells that it has.
FAMILY = """
setsid -f sh -c 'trap "" TERM; echo $$ >"$0"; exec sleep 1d' "$0"
sleep 1d &
echo $(cat "$0") $! $$
wait
"""


def flags(tmp_path):
    needs.root()
    return "leaks", "--no-web", "-o", tmp_path / "r"


@pytest.mark.parametrize("how", ["terminate", "kill"])
def test_nothing_is_left_running(tmp_path, how):
    os.mkfifo(fifo := tmp_path / "fifo")
    words = [*profiling.EBPFPROF, *flags(tmp_path), "-d", "1h", "--", "sh", "-c", FAMILY, fifo]
    with profiling.started(words, env=profiling.ENVIRONMENT, stdout=subprocess.PIPE) as leaks:
        family = [os.pidfd_open(int(pid)) for pid in leaks.stdout.readline().split()]
        getattr(leaks, how)()
        leaks.communicate()
    assert len(family) == 3
    for pidfd in family:
        assert select.select([pidfd], [], [], 0 if how == "terminate" else 60)[0]
        os.close(pidfd)


def test_a_command_that_outlasts_the_time_has_not_failed(tmp_path):
    result = profiling.ebpfprof(*flags(tmp_path), "-d", 1, "--fail", "--json", "--", "sleep", "1d")
    report = json.loads(result.stdout)
    assert (report["command"], report["exits"]) == ("leaks", [])


def test_the_commands_failure_is_passed_on_and_its_output_spares_the_json(tmp_path):
    command = "sh", "-c", "echo hello; exit 4"
    result = profiling.ebpfprof(*flags(tmp_path), "--json", "--", *command, check=False)
    assert result.returncode == 4 and "hello" in result.stderr
    assert [ended["status"] for ended in json.loads(result.stdout)["exits"]] == [4]


@pytest.mark.parametrize(
    ("words", "status"), [((), 2), (("--",), 2), ((1, "--", "true"), 2), (("--", "/none"), 127)]
)
def test_misuse(tmp_path, words, status):
    assert profiling.ebpfprof(*flags(tmp_path), *words, check=False).returncode == status


@pytest.mark.long
@pytest.mark.parametrize(("parts", "status"), [(("churn", "leak"), 3), (("churn",), 0)])
def test_fail_follows_the_verdicts(build, tmp_path, parts, status):
    command = programs.built(build, "heap_service.c"), 15, *parts
    result = profiling.ebpfprof(*flags(tmp_path), "--fail", "--", *command, input="\n", check=False)
    assert result.returncode == status, result.stdout
