"""Perf maps that grow, reuse addresses, or are not what they seem."""

import itertools
import os
import random

import numpy as np
import pytest

from ebpfprof.common.runtimes import all_runtimes
from ebpfprof.worker.elf.file import BadBinary
from ebpfprof.worker.jobs.perf_map import SymbolizeJit, tidied
from ebpfprof.worker.symbolize import perf_map
from tests.unit.worker.naming import opened

_KEYS = itertools.count()


@pytest.fixture
def append(tmp_path):
    """Adds to a map, and names addresses that were first sampled when it had the size `since`."""
    path, key = tmp_path / "map", next(_KEYS)

    def append_and_name(text, *addresses, since=0):
        with open(path, "ab") as file:
            file.write(text)
        sizes = np.full(len(addresses), since, np.int64)
        with opened(path) as files:
            found = SymbolizeJit(key, np.array(addresses, np.uint64), sizes, ()).run(files)
        return [found.symbols[index].function for index in found.indexes]

    return append_and_name


def test_a_line_counts_once_it_is_whole_and_only_for_its_own_code(append):
    unknown = "[JIT code]"
    assert append(b"1000 10 first\n0x2000 0x10 sec", 0x2000, 0x100F) == [unknown, "first"]
    assert append(b"ond\n", 0x2000, 0x1010, 0xFFF) == ["second", unknown, unknown]


def test_a_later_entry_wins_only_if_it_came_before_the_samples(append):
    old, new = b"1000 100 old\n", b"1080 100 new\n1000 10 old\n"
    assert append(old, 0x1090, since=len(old)) == ["old"]
    both = append(new, 0x1000, 0x1090, 0x1100, since=len(old))
    assert both == ["old", "[reused JIT code]", "new"]
    assert append(b"", 0x1090, since=len(old + new)) == ["new"]


def test_garbage_costs_only_its_own_lines(append):
    noise = random.Random(1).randbytes(100_000)
    bad = b"\nffffffffffffffffff 10 wide\n1000 -5 negative\n1000\n1000 10 \n"
    endless = b"x" * ((1 << 21) - len(noise + bad)) + b"1000 10 inside a line\n"
    text = noise + bad + endless + b"2000 10 \xff\x1b[2J\n3000 10 " + b"y" * 100_000 + b"\n"
    nothing, odd, long = append(text, 0x1000, 0x2000, 0x3000)
    assert nothing == "[JIT code]" and odd.startswith("\ufffd") and 100 < len(long) <= 4096


def test_a_huge_map_is_refused(append, tmp_path):
    append(b"", 1)
    os.truncate(tmp_path / "map", perf_map.MAX_BYTES + 1)
    with pytest.raises(BadBinary, match="larger than"):
        append(b"", 1)


def test_endless_overlaps_are_refused(append):
    with pytest.raises(BadBinary, match="overlap"):
        append(b"0 ffffff a\n" * (perf_map.MAX_MATCHES + 1), 1)


@pytest.mark.parametrize(
    ("runtime", "written", "shown"),
    [
        ("erlang", "$lists:map/2", "lists:map/2"),
        ("erlang", "$lists:map/2-CodeInfoPrologue", "lists:map/2"),
        ("mono", "Linq.Lookup`2<int, string>:Create (int)", "Linq.Lookup`2<int, string>.Create"),
        ("mono", "delegate_invoke_has_target", "(trampoline)"),
        ("mono", "int A.B`1<int>:Get (int,string)", "A.B`1<int>.Get"),
        ("mono", "A.B:.ctor ()", "A.B..ctor"),
        ("node", "JS:*parse /my app/main.js:3:15", "parse\t/my app/main.js"),
        ("node", "LazyCompile:~get size file:///a.mjs:3", "get size\t/a.mjs"),
        ("node", "JS:^ node:fs:1:1", "(anonymous)\tnode:fs"),
        ("node", "Builtin:ArrayMap", "Builtin:ArrayMap"),
    ],
)
def test_names_are_those_that_users_write(runtime, written, shown):
    assert tidied(written, all_runtimes()[runtime].perf_map_rewrites) == shown
