"""Runs the collector of tally.py on programs of the tests' own."""

import contextlib
import json
import signal
import subprocess
import sys
import time

from tests import needs
from tests.profiling import ENVIRONMENT, Profile, started

PIPES = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
NO_BUDGET = ("--max-overhead", "off")
CLOSED, OPEN, LINGER = range(3)


class Tallied(Profile):
    @property
    def seen(self):
        out = self.path.with_suffix(".json")
        nothing = {"windows": [], "reasons": [], "hindrances": []}
        return json.loads(out.read_text()) if out.exists() else nothing

    def until(self, condition, seconds=60):
        deadline = time.monotonic() + seconds
        while not condition(seen := self.seen):
            assert time.monotonic() < deadline and self.process.poll() is None, seen
            time.sleep(0.05)
        return seen

    def end(self):
        self.process.send_signal(signal.SIGINT)
        self.finish()

    def finish(self):
        self.stderr = self.process.stderr.read()
        assert self.process.wait() == 0 and "Traceback" not in self.stderr, self.stderr


@contextlib.contextmanager
def tallying(folder, command, *words, way="", prefix=(), **plan):
    """Yields once the probes are live."""
    needs.root()
    profile = Tallied(folder / "tally.ebpfprof")
    plan["out"] = str(profile.path.with_suffix(".json"))
    environment = ENVIRONMENT | {"TALLY": json.dumps(plan), "EBPFPROF_UPROBES": way}
    start = [
        sys.executable,
        "-m",
        "tests.integration.probes.tally",
        command,
        "--no-web",
        "-o",
        profile.path,
    ]
    # In a process group of its own, as under a shell: an orphaned one ignores Ctrl-Z.
    how = {"env": environment, "stderr": subprocess.PIPE, "process_group": 0, **PIPES}
    with started([*prefix, *start, *words], **how) as process:
        profile.process, banner = process, process.stderr.readline()
        assert banner.startswith("Profiling"), banner + process.stderr.read()
        yield profile


@contextlib.contextmanager
def target(*command):
    """It must end well when its stdin does."""
    with started(command, **PIPES) as process:
        process.stdout.readline()
        yield process
        process.stdin.close()
        assert process.wait() == 0


def tell(process):
    process.stdin.write("\n")
    process.stdin.flush()
