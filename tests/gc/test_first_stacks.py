"""A command's first stacks are whole, even if it has ended before the collector gets a turn."""

import subprocess
import sys

import pytest

from tests import needs, profiling
from tests.gc.observing import NO_BUDGET, ocaml
from tests.runtimes.interpreters import python, ruby

# The command line, with a collector that does nothing for all of its command's life.
LATE_COLLECTOR = """
import os; os.environ["OPENBLAS_NUM_THREADS"] = "1"
from ebpfprof.cli.main import main
from ebpfprof.session.command import Command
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
