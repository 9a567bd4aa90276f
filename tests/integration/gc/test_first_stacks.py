"""A command's first stacks are whole, even if it has ended before the collector gets a turn."""

import subprocess
import sys
from functools import partial

import pytest

from tests import needs, profiling
from tests.integration.gc.observing import NO_BUDGET, ocaml
from tests.integration.gc.test_hard_cases import bpftool, maps_of
from tests.integration.runtimes.interpreters import python, ruby
from tests.unit.system.host import wait_for

# The command line, with a collector that does nothing for all of its command's life.
LATE_COLLECTOR = """
import os; os.environ["OPENBLAS_NUM_THREADS"] = "1"
from ebpfprof.cli.main import main
from ebpfprof.capture.session.command import Command
def begin(command, begin=Command.begin):
    begin(command)
    os.waitid(os.P_PID, command.pid, os.WEXITED | os.WNOWAIT)
Command.begin = begin
main()
"""
# Each collects for ten times as long as it took to start. The interpreters also call the vDSO.
PYTHON = """
import gc, time
def inner(end):
    while time.process_time() < end: [time.time() for _ in range(20_000)], gc.collect()
def outer(): inner(10 * time.process_time() + 0.2)
outer()
"""
RUBY = """
def spent = Process.clock_gettime(Process::CLOCK_PROCESS_CPUTIME_ID)
def inner(finish)
  (20_000.times { Process.clock_gettime(Process::CLOCK_MONOTONIC) }; GC.start) while spent < finish
end
def outer = inner(10 * spent + 0.2)
outer
"""
OCAML = """
let[@inline never] inner finish = while Sys.time () < finish do ignore (List.init 5000 ref) done
let () = inner (10. *. Sys.time () +. 0.2); exit 0
"""
COMMANDS = {
    "python": lambda _: ([python(11), "-Sc", PYTHON], ("<module>", "outer", "inner")),
    "ruby": lambda _: (["env", ruby("3.1"), "--disable-gems", "-e", RUBY], ("outer", "inner")),
    "ocaml": lambda folder: ([ocaml(folder, 5, "late.ml", OCAML)], ("main", "Late.inner")),
}


@pytest.mark.parametrize("runtime", COMMANDS)
def test_samples_and_pauses_have_their_frames(tmp_path, runtime):
    """Python is a program, Ruby a library behind a wrapper, and OCaml 5 switches stacks."""
    needs.root()
    command, frames = COMMANDS[runtime](tmp_path)
    profile = profiling.Profile(tmp_path / "out")
    flags = ["--no-web", "--hz", "999", "--heap", "off", *NO_BUDGET, "-o", profile.path]
    words = [sys.executable, "-c", LATE_COLLECTOR, "run", *flags, "--", *command]
    subprocess.run(words, env=profiling.ENVIRONMENT, check=True, capture_output=True)
    for name in ("cpu", "gc_pause"):
        stacks = profile.folded(profile=name)
        assert profiling.under(stacks, *frames).total() > 0.8 * stacks.total(), name
        assert profiling.under(stacks, "[truncated]").total() < 0.02 * stacks.total(), name


def test_what_was_foreseen_is_dropped_after_the_start(tmp_path):
    """Later on, its files may have been overwritten or their tables unloaded."""
    needs.root()
    script = "import gc; gc.collect(); print(flush=True); input()"
    flags = ["--no-web", "--heap", "off", "-o", tmp_path / "out"]
    words = [*profiling.EBPFPROF, "run", *flags, "--", python(11), "-Sc", script]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with profiling.started(words, env=profiling.ENVIRONMENT, **pipes) as running:
        running.stdout.readline()
        (segments,), (layouts,) = (maps_of(running, n) for n in ("expected_segmen", "layouts"))
        wait_for(lambda: not bpftool("map", "dump", "id", segments))
        dump = partial(bpftool, "map", "dump", "id", layouts)
        wait_for(lambda: all(row["formatted"]["key"]["owner"] < 1 << 31 for row in dump()))
        assert "Traceback" not in running.communicate("\n")[1]
