"""`attach` and `run` as a user meets them: statuses, signals, accounts and bad input."""

import fcntl
import os
import pty
import pwd
import re
import shutil
import signal
import socket
import struct
import subprocess
import tempfile
import termios
import time
import urllib.request
from pathlib import Path

import pytest

from ebpfprof.capture.kernel.release import read_setting
from tests import needs, profiling
from tests.profiling import ebpfprof

QUICK = [*profiling.CPU_ONLY, "--no-web"]


@pytest.fixture(autouse=True)
def as_root():
    needs.root()


@pytest.fixture
def busy(build):
    with profiling.started([build("nested.c"), 120]) as process:
        yield process


@pytest.fixture
def caller():
    """The environment that sudo gives us, and a folder of that user's."""
    account = pwd.getpwnam("daemon")
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, account.pw_uid, account.pw_gid)
        yield {"SUDO_UID": str(account.pw_uid), "SUDO_GID": str(account.pw_gid)}, Path(folder)


def refusal(*arguments, status=1, **how):
    result = ebpfprof(*arguments, check=False, **how)
    assert result.returncode == status, result.stderr
    assert len(result.stderr.splitlines()) == 2, result.stderr
    return result.stderr


def children(pid):
    return [int(word) for word in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def status_of(pid):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return {name: value.split() for name, _, value in (line.partition(":") for line in lines)}


def gone(pid):
    try:
        return status_of(pid)["State"][0] == "Z"
    except OSError:
        return True


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_targets_that_cannot_be_profiled(build, tmp_path):
    assert "No process has PID" in refusal("attach", 2**22 + 1, cwd=tmp_path)
    assert "kernel thread" in refusal("attach", 2, cwd=tmp_path)
    with profiling.started([build("lifecycle.c"), 60, "threads"]) as process:
        wait_until(lambda: len(os.listdir(f"/proc/{process.pid}/task")) == 3)
        tid = max(set(map(int, os.listdir(f"/proc/{process.pid}/task"))) - {process.pid})
        assert f"Attach to {process.pid}" in refusal("attach", tid, cwd=tmp_path)
    with profiling.started([build("nested.c", "-m32"), 60]) as process:
        assert "32-bit" in refusal("attach", process.pid, cwd=tmp_path)
    assert "32-bit" in refusal("run", build("nested.c", "-m32"), status=125, cwd=tmp_path)
    with profiling.started(["true"]) as process:
        wait_until(lambda: gone(process.pid))
        assert "has exited" in refusal("attach", process.pid, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "flags", [["-d", "soon"], ["-d", "0"], ["--hz", "0"], ["--max-overhead", "-1"]]
)
def test_bad_flags(flags):
    assert flags[0] in refusal("attach", os.getpid(), *flags, status=2)


def test_outputs_and_ports_that_cannot_be_used(busy, tmp_path):
    (precious := tmp_path / "precious").write_text("keep me")
    assert "--force" in refusal("attach", busy.pid, "-o", precious, *QUICK)
    assert "missing" in refusal("attach", busy.pid, "-o", tmp_path / "missing/run", *QUICK)
    marker = tmp_path / "ran"
    refusal("run", "-o", precious, *QUICK, "touch", marker, status=125)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        listen = f"127.0.0.1:{taken.getsockname()[1]}"
        assert "in use" in refusal("attach", busy.pid, "--listen", listen, cwd=tmp_path)
    assert list(tmp_path.iterdir()) == [precious]
    assert precious.read_text() == "keep me"


@pytest.mark.parametrize(("script", "status"), [("exit 7", 7), ("kill -TERM $$", 143)])
def test_run_passes_on_streams_and_status(tmp_path, script, status):
    command = ["sh", "-c", f"cat; grep SigIgn /proc/$$/status; ls /proc/$$/fd; {script}"]
    result = ebpfprof("run", *QUICK, "--", *command, check=False, cwd=tmp_path, input="hello\n")
    bare = subprocess.run(command, input="hello\n", capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (status, bare.stdout)
    (recording,) = tmp_path.iterdir()
    assert re.match(f"Profiling .*{recording.name}\n.* lost", result.stderr, re.DOTALL)


def test_run_of_what_cannot_be_run(tmp_path):
    assert "not found" in refusal("run", "no-such-program", status=127, cwd=tmp_path)
    assert "not executable" in refusal("run", "/etc/passwd", status=126, cwd=tmp_path)
    assert not list(tmp_path.iterdir())


def test_the_command_runs_on_when_the_time_is_up(tmp_path):
    script = "until grep -q lost log; do sleep 0.1; done; exit 3"
    with (tmp_path / "log").open("w") as log:
        command = [*profiling.EBPFPROF, "run", "-d", "0.3", "-o", "run", *QUICK, "sh", "-c", script]
        assert subprocess.call(command, cwd=tmp_path, stderr=log, env=profiling.ENVIRONMENT) == 3
    assert profiling.Profile(tmp_path / "run").report["duration_s"] >= 0.3


def test_only_the_collector_is_root(caller):
    sudo, folder = caller
    flags = [*profiling.CPU_ONLY, "--listen", "127.0.0.1:0", "sleep", "60"]
    words = [*profiling.EBPFPROF, "run", "-o", folder / "run", *flags]
    with profiling.started(words, env=profiling.ENVIRONMENT | sudo, stderr=subprocess.PIPE) as run:
        url = re.search(r"http://\S+/", run.stderr.readline())[0]
        assert b"ebpfprof_samples_total" in urllib.request.urlopen(url + "metrics").read()
        ours = children(run.pid)
        wait_until(lambda: ["sleep"] in [status_of(pid)["Name"] for pid in ours])
        accounts = sorted((status_of(pid)["Uid"][1], status_of(pid)["CapEff"]) for pid in ours)
        none = ["0" * 16]
        assert accounts == [(sudo["SUDO_UID"], none), (sudo["SUDO_UID"], none), ("65534", none)]
        run.terminate()
        assert run.wait() == 128 + signal.SIGTERM
    (recording,) = folder.iterdir()
    assert (recording.stat().st_uid, recording.stat().st_mode & 0o777) == (
        int(sudo["SUDO_UID"]),
        0o600,
    )


def test_the_callers_permissions_decide_where_the_file_may_go(busy, caller, tmp_path):
    message = refusal("attach", busy.pid, "-o", tmp_path / "run", *QUICK, env=caller[0])
    assert "ermission" in message


def test_sigterm_ends_attach_with_a_report(busy, tmp_path):
    with profiling.attached(tmp_path / "run", busy.pid) as profile:
        wait_until(lambda: profiling.Profile(profile.path).under("heavy"))
        profile.process.terminate()
        assert profile.process.wait() == 0
    assert "heavy" in profile.stdout
    assert busy.poll() is None
    assert list(tmp_path.iterdir()) == [profile.path]


def test_after_kill_9_nothing_is_left_but_the_recording(busy, tmp_path):
    words = [*profiling.EBPFPROF, "attach", busy.pid, "-o", tmp_path / "run", *QUICK]
    with profiling.started(words, env=profiling.ENVIRONMENT, stderr=subprocess.PIPE) as profiler:
        profiler.stderr.readline()
        wait_until(lambda: profiling.Profile(tmp_path / "run").under("heavy"))
        others = children(profiler.pid)
        # The profiler opens and closes files while we read.
        infos = map(read_setting, Path(f"/proc/{profiler.pid}/fdinfo").iterdir())
        programs = set(re.findall(r"prog_id:\s+(\d+)", "".join(infos)))
    assert len(others) == 2
    assert programs
    wait_until(lambda: all(map(gone, others)))

    def loaded():
        listing = subprocess.check_output([needs.tool("bpftool"), "prog"], text=True)
        return set(re.findall(r"(?m)^(\d+):", listing))

    wait_until(lambda: not programs & loaded())
    assert profiling.Profile(tmp_path / "run").under("main", "heavy", "spin")
    assert busy.poll() is None


def test_a_full_disk_ends_the_run_and_keeps_what_was_stored(busy, tmp_path):
    (small := tmp_path / "small").mkdir()
    script = f"""
        mount -t tmpfs -o size=2m tmpfs {small}
        "$@" 2> log & profiler=$!
        until "$1" "$2" "$3" export {small}/run 2> /dev/null | grep -q heavy; do sleep 0.1; done
        cat /dev/zero > {small}/filler 2> /dev/null || true
        wait $profiler || echo $?
        rm {small}/filler; cp {small}/run* .
    """
    attach = [*profiling.EBPFPROF, "attach", str(busy.pid), "-o", small / "run", *QUICK]
    command = ["unshare", "--mount", "sh", "-ec", script, "-", *attach]
    output = subprocess.check_output(command, cwd=tmp_path, env=profiling.ENVIRONMENT, text=True)
    assert output == "1\n"
    _, cause, _ = (tmp_path / "log").read_text().splitlines()
    assert "full" in cause
    assert profiling.Profile(tmp_path / "run").under("heavy")


def test_the_rate_gives_way_to_the_budget_and_the_total_stays(build, tmp_path):
    flags = ["--heap", "off", "--hz", "4999", "--max-overhead", "1"]
    profile = profiling.run(tmp_path / "run", [build("shapes.c", "-g"), 2.5, 1000], flags)
    assert "rate was lowered" in " ".join(profile.stderr.split())
    assert profile.report["cpu"]["samples"] < 2.5 * 4999 / 1.5
    assert profile.stacks.total() / 1e9 == pytest.approx(2.5, rel=0.15)


def test_a_terminal_gets_a_live_status_line(busy, tmp_path):
    ours, theirs = pty.openpty()
    fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", 30, 100, 0, 0))
    words = [*profiling.EBPFPROF, "attach", busy.pid, "-d", 3.2, "-o", tmp_path / "run", *QUICK]
    with profiling.started(words, env=profiling.ENVIRONMENT, stdout=theirs, stderr=theirs):
        os.close(theirs)
        screen = b""
        while b"CPU" not in screen:
            screen += os.read(ours, 4096)
    os.close(ours)
    counts = [int(count) for count in re.findall(rb"0:0\d \| (\d+) samples, 0 lost", screen)]
    assert len(counts) >= 2
    assert counts[-1] > counts[0]
    assert screen.rindex(b"\x1b[r") > screen.rindex(b"\x1b[1;29r")


def test_hostile_process_names_stay_text(build, tmp_path):
    program = shutil.copy(build("nested.c"), tmp_path / os.fsdecode(b"a;\x1b[31m\xff\n)b"))
    profile = profiling.run(tmp_path / "run", [program, 0.2])
    assert "\x1b" not in profile.stderr
    assert all(stack[1] == "_start" for stack in profile.under("spin"))
    assert profile.under("spin")


def test_a_server_that_is_held_up_costs_no_sample(build, tmp_path):
    """A stopped server stands for the slowest of queries."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"WAIT": "1"}}
    flags = [*profiling.CPU_ONLY, "--hz", "15000", "--listen", "127.0.0.1:0"]
    with profiling.started([build("lifecycle.c"), 1.2, "threads"], **pipes) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "run", target.pid, flags=flags) as profile:
            ours = children(profile.process.pid)
            (server,) = (pid for pid in ours if status_of(pid)["Uid"][0] == "0")
            os.kill(server, signal.SIGSTOP)
            truth = float(target.communicate("\n")[0])
            os.kill(server, signal.SIGCONT)
    assert profile.report["cpu"]["lost"] == 0
    assert profile.stacks.total() / 1e9 == pytest.approx(truth, rel=0.1)


def test_a_script_without_a_shebang_and_one_whose_interpreter_is_missing(tmp_path):
    script = tmp_path / "script"
    script.touch(0o755)
    script.write_text("exit 9\n")
    assert ebpfprof("run", *QUICK, "-o", tmp_path / "a", script, check=False).returncode == 9
    script.write_text("#!/no/such/shell\n")
    result = ebpfprof("run", *QUICK, "-o", tmp_path / "b", script, check=False)
    assert (result.returncode, "interpreter" in result.stderr) == (127, True)


def test_a_report_that_nobody_can_read_does_not_change_the_status(tmp_path):
    command = [*profiling.EBPFPROF, "run", *QUICK, "sh", "-c", "mv *.ebpfprof moved; exit 7"]
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.call(command, cwd=tmp_path, stderr=writer, env=profiling.ENVIRONMENT) == 7
    os.close(writer)
    assert profiling.Profile(tmp_path / "moved").report["duration_s"] > 0


@pytest.mark.parametrize(("words", "status"), [(["run", "no-such"], 127), (["report", "no"], 1)])
def test_an_error_that_nobody_can_read_keeps_its_status(tmp_path, words, status):
    reader, writer = os.pipe()
    os.close(reader)
    how = {"cwd": tmp_path, "stderr": writer, "env": profiling.ENVIRONMENT}
    assert subprocess.call([*profiling.EBPFPROF, *words], **how) == status
    os.close(writer)


def test_a_command_finds_closed_streams_closed_and_is_recorded(tmp_path):
    script = "test -e /dev/fd/0 || test -e /dev/fd/1 || test -e /dev/fd/2 || exit 7"
    words = ["run", *QUICK, "-o", tmp_path / "run", "sh", "-c", script]
    prefix = ["sh", "-c", 'exec "$@" <&- >&- 2>&-', "-"]
    assert ebpfprof(*words, prefix=prefix, check=False).returncode == 7
    assert profiling.Profile(tmp_path / "run").report["finished"]


def test_a_closed_stdout_costs_no_recording(tmp_path):
    with profiling.started(["sleep", 600]) as target:
        words = ["attach", *QUICK, "-d", 0.1, "-o", tmp_path / "run", target.pid]
        ebpfprof(*words, prefix=["sh", "-c", 'exec "$@" >&-', "-"])
    assert profiling.Profile(tmp_path / "run").report["finished"]


def test_a_daemon_that_outlives_the_command_is_named(tmp_path):
    profile = profiling.run(tmp_path / "run", ["sh", "-c", "sleep 60 > /dev/null 2>&1 & echo $!"])
    os.kill(int(profile.stdout), signal.SIGKILL)
    assert f"attach {int(profile.stdout)}" in " ".join(profile.stderr.split())
