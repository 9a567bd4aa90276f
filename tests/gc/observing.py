"""Runs programs that print their runtime's own counters, and compares a recording with those."""

import json
import os
import subprocess
import warnings
from functools import cached_property, wraps
from typing import NamedTuple

import numpy as np

from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from ebpfprof.units import MILLISECOND
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.gc import preemptions
from tests.runtimes.interpreters import ruby

NO_BUDGET = ("--max-overhead", "off")
_EDGE_NS = 200_000
_ATTEMPTS = 4


def ocaml(folder, version, source="gc_split.ml", text=None, flags=()):
    """Compiles a program with OCaml 4 or 5."""
    home = needs.TOOLS / "ocaml5"
    compiler = needs.tool("ocamlopt") if version == 4 else needs.file(home / "bin/ocamlopt")
    own = {"PATH": f"{home}/bin:{os.environ['PATH']}", "OCAMLLIB": f"{home}/lib/ocaml"}
    (folder / source).write_text(text or (PROGRAMS / source).read_text())
    program = folder / f"ocaml{version}"
    environment = os.environ | (own if version == 5 else {})
    command = [compiler, "-g", *flags, source, "-o", program]
    subprocess.run(command, check=True, cwd=folder, env=environment)
    return program


def boehm(folder, *flags, source=PROGRAMS / "gc_split.c"):
    needs.file("/usr/include/gc.h")
    program = folder / "boehm"
    subprocess.run(
        [needs.tool("gcc"), "-O2", "-g", source, "-o", program, *flags, "-lgc"], check=True
    )
    return program


def ruby_extension(folder, version, source):
    names = "rubyhdrdir", "rubyarchhdrdir"
    script = f"puts RbConfig::CONFIG.values_at(*{list(names)})"
    headers = subprocess.check_output([ruby(version), "-e", script], text=True).splitlines()
    library = folder / f"{source.stem}.so"
    flags = ["-shared", "-fPIC", *(f"-I{needs.file(path)}" for path in headers)]
    subprocess.run([needs.tool("gcc"), *flags, source, "-o", library], check=True)
    return library


class Pause(NamedTuple):
    ns: int
    preempted_ns: int
    """For how long its process was preempted at its start and at its end."""


class Observed(profiling.Profile):
    def __init__(self, path, stdout="", stderr="", preempted=()):
        super().__init__(path, stdout, stderr)
        self.preempted = preempted

    @cached_property
    def own(self):
        """What the program printed last."""
        return json.loads(self.stdout.splitlines()[-1])

    @property
    def counts(self):
        return [generation["count"] for generation in self.report["gc"]]

    @property
    def heap(self):
        (heap,) = self.report["managed_heaps"]
        return heap

    def pauses(self):
        """In order. With the budget off, each has an event of its own."""
        with Recording.open(self.path) as recording:
            events = query.events(recording, Selection("gc_pause"))
            starts = events.times + recording.run.started_unix_ns
        own = [span for pid, *span in self.preempted if pid == self.report["gc"][0]["pid"]]
        out, back = np.array(own, np.int64).reshape(-1, 2).T
        pauses = []
        for start, ns in zip(starts.tolist(), events.weights.tolist(), strict=True):
            # An event's time is rounded down to the millisecond.
            near = [
                (out < edge + MILLISECOND + _EDGE_NS) & (back > edge - _EDGE_NS)
                for edge in (start, start + ns)
            ]
            pauses.append(Pause(ns, int((back - out)[near[0] | near[1]].sum())))
        return pauses

    def share_under(self, profile, function, other):
        """Of all that is under either function, or under none."""
        stacks = self.folded(profile=profile)
        assert profiling.under(stacks, other).total() < 0.05 * stacks.total()
        return profiling.under(stacks, function).total() / stacks.total()


def observe(folder, command, flags=NO_BUDGET, **how):
    with preemptions.recorded() as preempted:
        ran = profiling.run(folder / "gc.prof", command, ["--heap", "off", *flags], **how)
    return Observed(ran.path, ran.stdout, ran.stderr, preempted)


class PausesDifferError(AssertionError):
    pass


def assert_pauses_match(ours, own, at_least=3):
    """Every pause over a millisecond, by either clock, is within 10%. The runtime reads its clock a
    little apart from our probes, so any time for which it was preempted there may lie between."""
    both = zip(ours, own, strict=True)
    pairs = [(a, b) for a, b in both if max(a.ns - a.preempted_ns, b) > MILLISECOND]
    apart = [(a, b) for a, b in pairs if abs(a.ns - b) > 0.1 * b]
    wrong = [(a, b) for a, b in apart if abs(a.ns - b) > 0.1 * b + a.preempted_ns]
    if wrong or len(pairs) - len(apart) < at_least:
        raise PausesDifferError(f"{wrong or apart} of {len(pairs)}")


def again_if_pauses_differ(test):
    """What a hypervisor takes away is on no record. One run must have all of its pauses right."""

    @wraps(test)
    def attempts(tmp_path, **fixtures):
        for attempt in range(_ATTEMPTS - 1):
            (folder := tmp_path / str(attempt)).mkdir()
            try:
                return test(tmp_path=folder, **fixtures)
            except PausesDifferError as error:
                warnings.warn(f"pauses differed: {error}", stacklevel=1)
        (folder := tmp_path / "last").mkdir()
        return test(tmp_path=folder, **fixtures)

    return attempts
