"""The lines that feed a growing holder in CPython and Ruby."""

import contextlib
import json
import subprocess

import numpy as np
import pytest

from ebpfprof.capture.collectors.lines.evidence import Suspect
from ebpfprof.capture.collectors.lines.window import Plan, Window
from ebpfprof.capture.collectors.records import RingReader
from ebpfprof.capture.kernel.bpf import Bpf
from ebpfprof.capture.process import procfs
from ebpfprof.capture.process.images import Image
from ebpfprof.common.watchpoints import Births, Inquiry, Trigger, Watchpoint
from tests import needs, profiling
from tests.integration.snapshots.taking import PROGRAMS, in_process, ready

EVERY, REQUESTS, ALL_HITS = 10, 155, 6000
LATER = 2**62


def command(runtime, *arguments):
    language = runtime.rstrip("0123456789")
    name = "python3" if language == "python" else "ruby"
    is_debian = runtime in ("python311", "ruby31")
    binary = needs.file(f"/usr/bin/{name}" if is_debian else needs.TOOLS / runtime / "bin" / name)
    return [binary, PROGRAMS / f"lines.{'py' if language == 'python' else 'rb'}", *arguments]


def path_in(runtime):
    return "__main__.PENDING" if runtime.startswith("python") else "PENDING"


class Stepped:
    """A program that handles requests when it is told to, and the watchpoints on it."""

    def __init__(self, process, bpf, job, files):
        self.process, self.job, self.files = process, job, files
        self.bpf, self.ring = bpf

    def ask(self, inquiry):
        self.job.inquiries = [inquiry]
        (finding,) = self.job.run(self.files).findings
        return finding

    def open(self, points, tail, hits=ALL_HITS):
        pid = self.process.pid
        self.bpf.maps["processes"].put(pid, {"born": 1})
        tids = procfs.live_threads(pid)
        image = Image(1, pid, "lines", 0, live_threads=set(tids))
        return Window(self.bpf, image, tids, Plan(points, tail, hits, 0))

    def handle(self, requests):
        """Returns the times between which each kept object was made."""
        print(requests, file=self.process.stdin, flush=True)
        return np.array(self.process.stdout.readline().split(), np.uint64).reshape(-1, 2)

    def close(self, window):
        window.close()
        window.receive(self.ring.take())
        hits = window.hits
        hits["stack"] = hits["time"]  # Then the evidence says when each object was made.
        return hits


@pytest.fixture(scope="module")
def stepped():
    needs.root()

    @contextlib.contextmanager
    def start(runtime, kind, container):
        words = command(runtime, kind, container, EVERY, "steps")
        with ready(words) as process, in_process(process.pid) as (job, files):
            yield Stepped(process, (watch, ring), job, files)

    with contextlib.closing(Bpf(lean=True)) as bpf:
        watch = bpf.load("watch")
        ring = RingReader(watch, "watch_hits", "watch_hit")
        yield start


SCENES = [
    ("python311", "Order", "list"),
    ("python311", "dict", "passing"),
    ("python311", "str", "deque"),
    ("python310", "list", "passing"),
    ("python312", "dict", "list"),
    ("python313", "list", "dict"),
    ("python314", "dict", "deque"),
    ("ruby31", "Order", "passing"),
    ("ruby31", "String", "Array"),
    ("ruby34", "Order", "Array"),
    ("ruby34", "Hash", "passing"),
]


@pytest.mark.parametrize(("runtime", "kind", "container"), SCENES)
def test_only_the_births_of_kept_objects_are_proven(stepped, runtime, kind, container):
    """Every request makes objects of the same type, whose slots the kept ones then take."""
    suspect = Suspect(path_in(runtime), kind)
    with stepped(runtime, kind, container) as program:
        finding = program.ask(suspect.inquiry(LATER))
        window = program.open(finding.watchpoints, finding.container.tail)
        spans = program.handle(REQUESTS)
        suspect.add_births(program.close(window))
        assert window.saw_everything()
        program.handle(4000)  # The cache turns over.
        suspect.answered(program.ask(suspect.inquiry(LATER)), True)
    times = np.array(list(suspect.proven_births), np.uint64)[:, None]
    inside = (times > spans[:, 0]) & (times < spans[:, 1])
    assert inside.any(axis=1).all()
    # A birth is not seen if it takes a new page or pool.
    assert inside.any(axis=0).sum() >= len(spans) / 2


@pytest.mark.parametrize(("container", "stores"), [("list", 14), ("passing", 0)])
def test_stores_count_unless_entries_also_leave(stepped, container, stores):
    suspect = Suspect("__main__.PENDING", "tuple")
    with stepped("python311", "tuple", container) as program:
        finding = program.ask(suspect.inquiry(LATER))
        assert finding.watchpoints == []  # Tuples have a free list for each length.
        length = finding.container.length_at
        window = program.open([Watchpoint(Trigger.LENGTH, length, length)], None)
        program.handle(REQUESTS)
        suspect.add_stores(program.close(window))
    assert len(suspect.proven_stores) == stores


def test_the_kernel_ends_a_window_that_nobody_closes(stepped):
    with stepped("python311", "Order", "list") as program:
        finding = program.ask(Inquiry("__main__.PENDING", "Order", []))
        window = program.open(finding.watchpoints, finding.container.tail, hits=50)
        program.handle(5000)
        assert len(program.close(window)) == 50 and window.traps < 100
        assert window.saw_everything()
        window.image.live_threads.add(1)
        assert not window.saw_everything()


def test_a_debugger_can_set_a_watchpoint_during_a_window(stepped):
    with stepped("python311", "dict", "list") as program:
        finding = program.ask(Inquiry("__main__.PENDING", "dict", []))
        window = program.open(finding.watchpoints, finding.container.tail)
        steps = f"watch *(long *){finding.container.length_at}", "echo set\\n", "continue"
        gdb = [needs.tool("gdb"), "-nx", "-batch", "-readnever", "-p", program.process.pid]
        gdb += [word for step in steps for word in ("-ex", step)]
        with profiling.started(gdb, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as debugger:
            assert "set\n" in debugger.stdout
            assert len(program.handle(REQUESTS))
            said = debugger.stdout.read()
        assert len(program.close(window))
    assert "Hardware watchpoint 1" in said and "New value = 3001" in said


def test_a_damaged_container_proves_nothing(stepped):
    with stepped("python311", "Order", "list") as program:
        container = program.ask(Inquiry("__main__.PENDING", "Order", [])).container
        noise = np.random.default_rng(1).integers(-(2**63), 2**63, 100)
        births = Births(noise, np.arange(100), np.arange(100), noise, noise, noise, 100)
        with open(f"/proc/{program.process.pid}/mem", "r+b", buffering=0) as memory:
            for length in (2**62, -1, 2**30):
                memory.seek(container.length_at)
                memory.write(length.to_bytes(8, "little", signed=True))
                finding = program.ask(Inquiry("__main__.PENDING", "Order", [births]))
                assert finding is None or finding.kept == [[]]


@pytest.mark.long
@pytest.mark.parametrize(
    ("runtime", "arguments", "line"),
    [
        ("python311", "Order list 300", 2),
        ("python311", "Order passing 300 same", 2),
        ("python314", "dict list 200", 2),
        ("ruby31", "literal Array 100", 3),
        ("ruby34", "Order Hash 200", 3),
    ],
)
def test_leaks_names_the_line(runtime, arguments, line, tmp_path):
    needs.root()
    with ready(command(runtime, *arguments.split())) as target:
        flags = "--json", "--no-web", "-o", tmp_path / "profile"
        report = json.loads(profiling.ebpfprof("leaks", target.pid, *flags).stdout)
    (leak,) = (each for each in report["leaks"] if each["verdict"] == "growing")
    assert (leak["held_by"], leak["function"], leak["line"]) == (path_in(runtime), "accept", line)
    assert leak["callers"][0].startswith("handle ")
