"""Runs programs that print their runtime's own counters, and compares a recording with those."""

import json
import os
import subprocess
from functools import cached_property

import pytest

from ebpfprof.recording import query
from ebpfprof.recording.reader import Recording
from ebpfprof.recording.selection import Selection
from tests import needs, profiling

PROGRAMS = needs.REPOSITORY / "tests/programs"
NO_BUDGET = ("--max-overhead", "off")
MILLISECOND = 10**6


def ocaml(folder, version, source="gc_split.ml", text=None):
    """Compiles a program with OCaml 4 or 5."""
    home = needs.TOOLS / "ocaml5"
    compiler = needs.tool("ocamlopt") if version == 4 else needs.file(home / "bin/ocamlopt")
    own = {"PATH": f"{home}/bin:{os.environ['PATH']}", "OCAMLLIB": f"{home}/lib/ocaml"}
    (folder / source).write_text(text or (PROGRAMS / source).read_text())
    program = folder / f"ocaml{version}"
    environment = os.environ | (own if version == 5 else {})
    command = [compiler, "-g", source, "-o", program]
    subprocess.run(command, check=True, cwd=folder, env=environment)
    return program


def boehm(folder, *flags, source=PROGRAMS / "gc_split.c"):
    needs.file("/usr/include/gc.h")
    program = folder / "boehm"
    subprocess.run(
        [needs.tool("gcc"), "-O2", "-g", source, "-o", program, *flags, "-lgc"], check=True
    )
    return program


def ruby(version):
    return needs.file("/usr/bin/ruby3.1" if version == "3.1" else needs.TOOLS / "ruby34/bin/ruby")


def python(minor):
    conda = needs.TOOLS / f"python3{minor}/bin/python3"
    return needs.file("/usr/bin/python3.11" if minor == 11 else conda)


class Observed(profiling.Profile):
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
            return query.events(recording, Selection("gc_pause")).weights.tolist()

    def share_under(self, profile, function, other):
        """Of all that is under either function, or under none."""
        stacks = self.folded(profile=profile)
        assert profiling.under(stacks, other).total() < 0.05 * stacks.total()
        return profiling.under(stacks, function).total() / stacks.total()


def observe(folder, command, flags=NO_BUDGET, **how):
    ran = profiling.run(folder / "gc.prof", command, ["--heap", "off", *flags], **how)
    return Observed(ran.path, ran.stdout, ran.stderr)


def assert_pauses_match(ours, own):
    """Each clock is read at a slightly different place, and a busy host may take the CPU away in
    between. So a few pauses may differ; the others are within 10%."""
    pairs = [pair for pair in zip(ours, own, strict=True) if min(pair) > MILLISECOND]
    close = [mine == pytest.approx(theirs, rel=0.1) for mine, theirs in pairs]
    assert len(pairs) >= 3
    assert close.count(False) <= 2 + len(pairs) // 5, pairs
