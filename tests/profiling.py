"""Takes real profiles through the command line, and reads them back the way a user would."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from collections import Counter
from functools import cached_property

from tests import needs

EBPFPROF = [sys.executable, "-m", "ebpfprof"]
ENVIRONMENT = {
    **{
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("SUDO_", "COLUMNS"))
    },
    "PYTHONPATH": str(needs.REPOSITORY),
    "EBPFPROF_DEBUG": "1",
}
CPU_ONLY = ["--heap", "off", "--no-gc", "--max-overhead", "off"]


def ebpfprof(*arguments, check=True, prefix=(), env=None, **how):
    command = [*prefix, *EBPFPROF, *map(str, arguments)]
    environment = ENVIRONMENT | (env or {})
    result = subprocess.run(command, capture_output=True, text=True, env=environment, **how)
    assert not check or result.returncode == 0, result.stderr
    assert "Traceback" not in result.stderr, result.stderr
    return result


class Profile:
    def __init__(self, path, stdout="", stderr=""):
        self.path, self.stdout, self.stderr = path, stdout, stderr

    @cached_property
    def report(self):
        return json.loads(ebpfprof("report", self.path, "--json").stdout)

    def folded(self, *flags, profile="cpu"):
        """Weights by stack; a stack is a tuple of the process's name and its frames, root first."""
        text = ebpfprof("export", self.path, "--profile", profile, "--format", "folded", *flags)
        lines = (line.rpartition(" ") for line in text.stdout.splitlines())
        return Counter({tuple(stack.split(";")): int(weight) for stack, _, weight in lines})

    @cached_property
    def stacks(self):
        return self.folded()

    def under(self, *functions):
        return under(self.stacks, *functions)

    def share(self, *functions):
        return self.under(*functions).total() / self.stacks.total()

    @property
    def complete(self):
        """The share of the CPU time whose stacks are complete."""
        return 1 - self.share("[truncated]") - self.share("[lost]")


def under(stacks, *functions):
    """The stacks that hold these frames in this order, with or without others between them."""

    def holds(stack):
        rest = iter(stack)
        return all(function in rest for function in functions)

    return Counter({stack: weight for stack, weight in stacks.items() if holds(stack)})


def run(path, command, flags=CPU_ONLY, **how):
    """`ebpfprof run`, to the command's end."""
    needs.root()
    result = ebpfprof("run", "--no-web", "-o", path, *flags, "--", *command, **how)
    return Profile(path, result.stdout, result.stderr)


def shortfall(seconds, command, **how):
    """By what factor a command's fixed work falls short of this much CPU time here; at least 1."""
    before = os.times().children_user
    subprocess.run(list(map(str, command)), check=True, capture_output=True, text=True, **how)
    return max(1, seconds / max(0.01, os.times().children_user - before))


@contextlib.contextmanager
def started(command, **how):
    """A process of the test's own, which is killed afterwards."""
    with subprocess.Popen([str(word) for word in command], text=True, **how) as process:
        try:
            yield process
        finally:
            process.kill()


@contextlib.contextmanager
def _watching(pids):
    exits = [os.pidfd_open(int(pid)) for pid in pids]
    try:
        yield lambda: bool(exits) and len(select.select(exits, [], [], 0)[0]) == len(exits)
    finally:
        for fd in exits:
            os.close(fd)


@contextlib.contextmanager
def attached(path, *pids, flags=(*CPU_ONLY, "--no-web"), command="attach", env=None, **how):
    """Yields once every probe is live. The profile, with its `process` and `banner`, can be read
    after the block, which ends the run with SIGINT unless its targets have exited."""
    needs.root()
    words = [*EBPFPROF, command, "-o", path, *flags, *pids]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with (
        _watching(pids) as all_exited,
        started(words, env=ENVIRONMENT | (env or {}), **pipes, **how) as process,
    ):
        profile = Profile(path)
        profile.process, profile.banner = process, process.stderr.readline()
        assert profile.banner.startswith("Profiling"), profile.banner + process.stderr.read()
        yield profile
        # To a run that is ending already, a signal means not to wait for the last stacks and names.
        if not all_exited():
            process.send_signal(signal.SIGINT)
        profile.stdout, profile.stderr = process.communicate()
        assert process.returncode == 0 and "Traceback" not in profile.stderr, profile.stderr
