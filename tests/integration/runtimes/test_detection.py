"""The ways in which a process comes to have a runtime."""

import subprocess

import pytest

from tests import profiling
from tests.bookshop import wait_for_cpu
from tests.integration.gc.observing import ocaml
from tests.integration.runtimes import scenes
from tests.integration.runtimes.interpreters import python
from tests.unit.system.host import wait_for

FLAGS = [*profiling.CPU_ONLY, "--hz", "1000"]
SCRIPT = """
import sys, time
def busy(seconds):
    end = time.process_time() + seconds
    while time.process_time() < end: sum(range(1000))
busy(float(sys.argv[1]))
"""
MANY_THREADS = """
import sys, threading, time
def busy():
    print(flush=True), sys.stdin.readline()
    end = time.process_time() + 0.3
    while time.process_time() < end: sum(range(1000))
    print(flush=True), sys.stdin.readline()
for _ in range(200):
    threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
busy()
"""


def test_a_script_of_100_ms_gets_its_names(tmp_path):
    script = tmp_path / "short"
    script.write_text(f"#!{python(11)} -S{SCRIPT}")
    script.chmod(0o755)
    profile = profiling.run(tmp_path / "profile", [script, 0.1], FLAGS)
    assert profile.under("<module>", "busy").total() > 0.06e9
    # The interpreter reads the clock as it starts and ends, too.
    callers = {"busy", "Py_InitializeFromConfig", "Py_FinalizeEx"}
    assert all(callers.intersection(stack) for stack in profile.under("clock_gettime"))


def test_attach_finds_the_thread_among_many(tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with profiling.started([python(11), "-Sc", MANY_THREADS], **pipes) as target:
        target.stdout.readline()
        flags = [*FLAGS, "--no-web"]
        with profiling.attached(tmp_path / "profile", target.pid, flags=flags) as profile:
            print(file=target.stdin, flush=True)
            target.stdout.readline()
    assert profile.share("<module>", "busy") > 0.99
    (entry,) = profile.report["runtimes"]
    assert (entry["pid"], entry["runtime"], entry["observed"]) == (target.pid, "cpython", True)


def test_a_shared_interpreter_is_found_after_exec_and_dlopen(tmp_path, build):
    """It is learnt of while it runs, and that takes as long as the host is busy."""
    path, waiting = tmp_path / "profile", ["sh", "-c", 'echo; read _; exec "$@"', "sh"]
    command = [*waiting, build("embeds_python.c"), "-Sc", SCRIPT, 600]
    with profiling.started(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(path, target.pid, flags=[*FLAGS, "--no-web"]) as profile:
            print(file=target.stdin, flush=True)
            wait_for_cpu(target.pid, 1)
            wait_for(lambda: profiling.Profile(path).under("busy").total() > 0.05e9)
    scenes.always(profile, "main", "<module>", "busy")
    assert [entry["runtime"] for entry in profile.report["runtimes"]] == ["cpython"]


@pytest.mark.parametrize(("major", "series"), [(4, "4.13."), (5, "5.3.")])
def test_an_ocaml_program_that_links_sys_tells_its_version(tmp_path, major, series):
    source = "let () = print_endline Sys.executable_name; ignore (read_line ())"
    program = ocaml(tmp_path, major, "waits.ml", source)
    with profiling.started([program], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as target:
        target.stdout.readline()
        with profiling.attached(tmp_path / "profile", target.pid, flags=FLAGS) as profile:
            pass
    (entry,) = profile.report["runtimes"]
    assert entry["runtime"] == "ocaml" and entry["version"].startswith(series)


def test_other_programs_have_no_runtime(tmp_path):
    assert profiling.run(tmp_path / "profile", ["true"]).report["runtimes"] == []
