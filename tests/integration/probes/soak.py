"""Cycles probes on a busy target and kills the profiler, again and again. Meant for a guest.

    python -m tests.integration.probes.soak PROBED ROUNDS

Each profiler is a fork of this process, because an emulated machine imports slowly.
"""

import contextlib
import faulthandler
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time

from ebpfprof.capture.context import Context
from ebpfprof.capture.kernel.tracefs import Tracefs
from ebpfprof.capture.kernel.uprobes import has_uprobe_multi
from ebpfprof.capture.probes import arming
from ebpfprof.capture.probes.calibration import Calibration
from ebpfprof.capture.probes.probe import HitCosts
from ebpfprof.capture.session.record import load_bpf
from ebpfprof.capture.settings import Settings
from ebpfprof.capture.sink import RecordSink
from ebpfprof.recording.model import Resume, Run
from ebpfprof.worker.job import Job
from tests.integration.probes import tally
from tests.vm.traces import bpf_objects, changed_code, eventually_empty

PROBES = [
    *("outer", "outer:return", "pushed", "pushed:return", "moved", "stepped", "forked:exit"),
    *("malloc", "free", "rare", "probed:mark:usdt"),
]


class InlineWorker:
    """Runs jobs at once, and remembers their results across forks."""

    def __init__(self):
        self.results, self.due, self.backlog = {}, [], 0

    def submit(self, job: Job, files, done, first=False):
        key = repr(job), os.fstat(files[0]).st_size
        if key not in self.results:
            self.results[key] = job.run(files)
        self.due.append((done, self.results[key]))

    def cached(self, job, files):
        return None

    def drain(self, seconds=0):
        while self.due:
            done, result = self.due.pop(0)
            done(result)


def profile(pid, worker, budget, seconds, windows_seen):
    settings, sink = Settings(max_overhead=budget), RecordSink(lambda record: None)
    with contextlib.ExitStack() as cleanup:
        bpf = cleanup.enter_context(contextlib.closing(load_bpf(settings)))
        context = Context(settings, bpf, sink, worker)
        cleanup.callback(context.close)
        collector = tally.Tally(context)
        cleanup.callback(collector.stop)
        context.processes.follow(pid)
        faulthandler.dump_traceback_later(360, exit=True)

        def turn():
            for image in context.unwinder.poll():
                collector.image_changed(image)
            collector.poll(time.monotonic_ns())
            assert not collector.reasons, collector.reasons
            time.sleep(0.02)

        turn()
        while not collector.prepared:
            turn()
        # With a start in the future, children are probed at once too.
        sink.begin(Run(0, "attach", [], {}, {}), Resume(time_ns=-(10**12)))
        collector.start()
        os.kill(pid, signal.SIGCONT)
        while not any(window["hits"] for window in collector.windows):
            turn()
        os.write(windows_seen, b".")
        end = time.monotonic() + seconds
        while time.monotonic() < end:
            turn()


def in_child(action):
    if pid := os.fork():
        return pid
    try:
        action()
    except BaseException:
        sys.excepthook(*sys.exc_info())
        os._exit(1)
    os._exit(0)


def warm(worker, pid):
    """Fills the worker's memory in this process, without loading any BPF."""
    from ebpfprof.capture.process import procfs
    from ebpfprof.worker.jobs.tables import BuildTable, DescribeBinary

    for path in {mapped.path for mapped in procfs.executable_mappings(pid, pid, 0)}:
        if path.startswith("/"):
            with open(path, "rb") as file:
                for job in (DescribeBinary(), BuildTable(), tally.Tally.wanted(None)):
                    worker.submit(job, [file.fileno()], lambda result: None)
    worker.drain()


def main(program, rounds):
    tally.PLAN.update(probes=PROBES, stacks=True, linger=["free"], linger_ns=10**6)
    os.environ["EBPFPROF_CACHE_DIR"] = tempfile.mkdtemp()
    arming.ARMING_SHARE = 0.3  # Far more cycles than a user would get.
    worker, before, tracefs = InlineWorker(), bpf_objects(), Tracefs()
    ways = ["multi", "kept", "multi", "pmu"] if has_uprobe_multi() else ["kept", "kept", "pmu"]
    kinds = ["busy", "jailed", "orphan"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    dies_with_us = ["setpriv", "--pdeathsig=KILL", "nice"]
    targets = [subprocess.Popen([*dies_with_us, program, kind, "2"], **pipes) for kind in kinds]
    for target in targets:
        target.stdout.readline()
        target.send_signal(signal.SIGSTOP)
    warm(worker, targets[0].pid)
    with contextlib.closing(load_bpf(Settings())) as bpf:
        for name in ("calls", "pools"):  # This kernel's verifier must take them too.
            bpf.load(name)
    for number in range(rounds):
        way, target = ways[number % len(ways)], targets[(number + number // 3) % len(targets)]
        os.environ["EBPFPROF_UPROBES"] = way
        if number == 1:  # Its process takes most of a round to start.
            arming.calibrate = lambda *_: Calibration(HitCosts(20_000, 40_000, 20_000), None)
        budget = None if way == "pmu" or number % 7 == 6 else 0.5
        killed = number % 5 != 4
        seen, tell = os.pipe()
        arguments = (target.pid, worker, budget, 300 if killed else 0.5, tell)
        profiler = in_child(lambda arguments=arguments: profile(*arguments))
        os.close(tell)
        assert os.read(seen, 1), "the profiler saw no hit"
        os.close(seen)
        if killed:
            time.sleep(random.uniform(0, 1))
            os.kill(profiler, signal.SIGKILL)
        assert os.waitpid(profiler, 0)[1] == (signal.SIGKILL if killed else 0)
        eventually_empty(lambda target=target: changed_code(target.pid))
        assert target.poll() is None, f"the target ended with {target.returncode}"
        target.send_signal(signal.SIGSTOP)
        ending = "killed" if killed else "ended"
        print(f"{time.monotonic():.0f} s:", number, way, target.args[-2], ending, flush=True)
    eventually_empty(lambda: bpf_objects() - before)
    eventually_empty(tracefs.defined)
    for target in targets:
        target.send_signal(signal.SIGCONT)
        target.communicate()
        assert target.returncode == 0
    print(json.dumps({"rounds": rounds, "ways": sorted(set(ways))}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
