"""Attaches the whole product to busy programs and ends it in every way, again and again.

    python -m tests.vm.soak ROUNDS NAME=CHECKSUM=COMMAND...

For a guest. Each profiler is a fork of this process, because an emulated machine imports slowly.
"""

import collections
import contextlib
import gc
import hashlib
import importlib
import json
import os
import pickle
import pkgutil
import random
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ebpfprof
from ebpfprof.capture.kernel.tracefs import Tracefs
from ebpfprof.capture.probes.arming import Arming
from ebpfprof.cli.main import exit_status
from ebpfprof.output.report import Report
from ebpfprof.recording.reader import Recording
from ebpfprof.worker.jobs.sites import FindSites
from tests.vm.traces import bpf_objects, changed_code, eventually_empty

# Each list's length is prime to the others' and to four targets, so all combinations come up.
ENDINGS = ["kill -9", "SIGINT", "kill -9 of the group", "SIGTERM", "kill -9"]
FLAGS = [
    ["--max-overhead", "off"],
    ["--max-overhead", "40", "--off-cpu", "--locks"],
    ["--heap", "exact"],
]


class Target:
    def __init__(self, description, folder):
        self.name, self._checksum, command = description.split("=", 2)
        self._output = folder / f"{self.name}.out"
        with open(self._output, "ab") as output:
            start = ["setpriv", "--pdeathsig=KILL", "nice", "-n", "19", *shlex.split(command)]
            self.process = subprocess.Popen(start, stdout=output)
        self.check()

    def check(self):
        """Waits for more results, checks all since the last time, and stops the program."""
        size = self._output.stat().st_size
        while self._output.stat().st_size < size + 3 * len(self._checksum):
            assert self.process.poll() is None, f"{self.name}: status {self.process.returncode}"
            time.sleep(0.02)
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        results = self._output.read_text().split()
        os.truncate(self._output, 0)
        assert set(results) == {self._checksum}, (self.name, set(results))


def tell(news):
    """A run takes long, and can be followed on the host."""
    with open(Path(os.environ["OUT"]) / "progress.txt", "a") as progress:
        print(f"{time.monotonic():.1f} s: {news}", file=progress)


def spare_the_emulator():
    """Each binary is searched for probe sites once, and no debug info is read."""
    memory, search = Path(tempfile.mkdtemp()), FindSites.run
    memory.chmod(0o777)

    def run(job, files):
        key = hashlib.sha1(repr((job, os.fstat(files[0]).st_ino)).encode()).hexdigest()
        if not (memory / key).exists():
            (memory / key).write_bytes(pickle.dumps(search(job, files)))
        return pickle.loads((memory / key).read_bytes())

    FindSites.run, FindSites.cacheable = run, False
    if os.path.isdir("/usr/lib/debug"):
        subprocess.run(["mount", "-t", "tmpfs", "none", "/usr/lib/debug"], check=True)


def start_profiler(arguments, log, target):
    """The target would take half of the emulator, so it rests until the first probe is due."""

    def resume(*arguments, resume=Arming.resume):
        os.kill(target, signal.SIGCONT)
        Arming.resume = resume
        resume(*arguments)

    if pid := os.fork():
        return pid
    status = 1
    try:
        Arming.resume = resume
        os.setsid()
        output = os.open(log, os.O_WRONLY | os.O_APPEND)
        os.dup2(output, 1)
        os.dup2(output, 2)
        status = exit_status(list(map(str, arguments)))
    finally:
        os._exit(status)


def survivors():
    """Live forks of this process."""
    own, found = Path("/proc/self/cmdline").read_bytes(), set()
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if path.read_bytes() == own:
                found.add(int(path.parent.name))
    return found - {os.getpid()}


def one_round(target, flags, ending, folder, chance):
    """Says whether there were breakpoints in the target just before the end, and the samples."""
    path, log, pid = folder / "soak.ebpfprof", folder / "log", target.process.pid
    tell(f"{target.name}, {' '.join(flags)}, {ending}")
    log.write_text("")
    profiler = start_profiler(["attach", pid, "--no-web", "-o", path, *flags], log, pid)
    while "Profiling" not in log.read_text():
        assert os.waitpid(profiler, os.WNOHANG)[0] == 0, log.read_text()
        time.sleep(0.1)
    tell("profiling")
    target.process.send_signal(signal.SIGCONT)
    time.sleep(chance.uniform(0.2, 1.5))
    armed = bool(changed_code(pid))
    killed = ending.startswith("kill")
    send = os.killpg if "group" in ending else os.kill
    send(profiler, signal.SIGKILL if killed else getattr(signal, ending))
    eventually_empty(lambda: changed_code(pid))
    target.check()
    tell("the target is well")
    assert os.waitpid(profiler, 0)[1] == (signal.SIGKILL if killed else 0), log.read_text()
    assert not changed_code(pid)
    eventually_empty(survivors)
    assert "Traceback" not in log.read_text(), log.read_text()
    with Recording.open(path) as recording:
        samples = Report(recording).document()["cpu"]["samples"]
    for file in folder.glob(f"{path.name}*"):
        file.unlink()
    return armed, samples


def main(rounds, descriptions):
    for module in pkgutil.walk_packages(ebpfprof.__path__, "ebpfprof."):
        if not module.name.startswith("ebpfprof.server.") and module.name[-1] != "_":
            importlib.import_module(module.name)
    for name in ("numpy.ma", "zstandard", "iced_x86"):
        importlib.import_module(name)
    spare_the_emulator()
    gc.freeze()
    folder, chance, before = Path(tempfile.mkdtemp()), random.Random(1), bpf_objects()
    targets = [Target(description, folder) for description in descriptions]
    armed_rounds, sampled_rounds = collections.Counter(), collections.Counter()
    for number in range(rounds):
        target, flags, ending = (each[number % len(each)] for each in (targets, FLAGS, ENDINGS))
        armed, samples = one_round(target, flags, ending, folder, chance)
        armed_rounds[target.name] += armed
        sampled_rounds[target.name] += samples > 0
        tell(f"round {number} is over: {armed=} {samples=}")
        eventually_empty(lambda: bpf_objects() - before)
    # A killed profiler's definitions are inert, and the next one removes them.
    tracefs = Tracefs()
    tracefs.sweep()
    assert not tracefs.defined()
    print(json.dumps({"armed": armed_rounds, "sampled": sampled_rounds}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
