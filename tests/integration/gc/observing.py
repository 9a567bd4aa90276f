"""Runs programs that print their runtime's own counters, and compares a recording with those."""

import json
import os
import subprocess
from functools import cached_property
from typing import NamedTuple

from ebpfprof.common.units import MILLISECOND
from ebpfprof.recording import query
from ebpfprof.recording.merge import merged_tree, same_function
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import needs, profiling
from tests.conftest import PROGRAMS
from tests.integration.gc import absences
from tests.integration.runtimes.interpreters import ruby

NO_BUDGET = ("--max-overhead", "off")
_EDGE_NS = 200_000
_LONGEST = 10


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
    absent_ns: int
    """Its thread's longest absence at its start, plus that at its end."""


class Observed(profiling.Profile):
    def __init__(self, path, stdout="", stderr="", absent=None):
        super().__init__(path, stdout, stderr)
        self.absent = absent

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
            tids = [recording.thread(thread).tid for thread in events.threads.tolist()]
        return [
            Pause(ns, sum(self._absence(tid, start) | self._absence(tid, start + ns)))
            for tid, start, ns in zip(tids, starts.tolist(), events.weights.tolist(), strict=True)
        ]

    def _absence(self, tid, edge):
        """The length of the longest one near it, as a set: both edges may have the same."""
        left, back = self.absent[tid].T
        # An event's time is rounded down to the millisecond.
        near = (left < edge + MILLISECOND + _EDGE_NS) & (back > edge - _EDGE_NS)
        return {int((back - left)[near].max(initial=0))}

    def share_of_pauses(self, *functions):
        """By number. By time, one pause that lost its CPU could outweigh hundreds."""
        selection = Selection("gc_pause")
        with Recording.open(self.path) as recording:
            events = query.events(recording, selection)
            tree, nodes = merged_tree(recording, selection, events, same_function)
        paths = [[label.function for label in tree.path(node)] for node in nodes.tolist()]
        return sum(set(functions) <= set(path) for path in paths) / len(paths)

    def share_under(self, profile, function, other):
        """Of all that is under either function, or under none."""
        stacks = self.folded(profile=profile)
        assert profiling.under(stacks, other).total() < 0.05 * stacks.total()
        return profiling.under(stacks, function).total() / stacks.total()


def observe(folder, command, flags=NO_BUDGET, **how):
    ran = profiling.run(folder / "gc.prof", command, ["--heap", "off", *flags], **how)
    return Observed(ran.path, ran.stdout, ran.stderr)


def observe_pauses(folder, command, **how):
    """For a test of `Observed.pauses`."""
    with absences.recorded() as absent:
        observed = observe(folder, command, **how)
    observed.absent = absent
    return observed


def assert_pauses_match(ours, own, at_least=3):
    """Every pause over a millisecond, by either clock, is within 10%, but for any absence of its
    thread between the two clocks. `at_least` of the longest need no such excuse."""
    pairs = sorted(zip(ours, own, strict=True), key=lambda pair: -min(pair[0].ns, pair[1]))
    long = [(a, b) for a, b in pairs if max(a.ns - a.absent_ns, b) > MILLISECOND]
    apart = [(a, b) for a, b in long if abs(a.ns - b) > 0.1 * b + a.absent_ns]
    assert not apart, apart
    longest = pairs[: max(_LONGEST, len(long))]
    assert sum(abs(a.ns - b) <= 0.1 * b for a, b in longest) >= at_least, longest
