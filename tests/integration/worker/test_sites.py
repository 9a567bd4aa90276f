"""Where probes go, against objdump and readelf."""

import os
import re
import subprocess

import pytest

from ebpfprof.worker.jobs.sites import Argument, FindSites
from ebpfprof.worker.sites.markers import parse_argument
from tests import needs
from tests.needs import LIBRARIES

EMULATED = re.compile(r"push +%r|j\w+ +[0-9a-f]+ |call +[0-9a-f]+ |nop$")
SOURCE = """
#include <stdlib.h>
__attribute__((noinline)) static int helper(int unused, int *count, int step)
{
    if (__builtin_expect(*count < 0, 0))
        abort();
    return *count * step + rand();
}
int twin(int count) { return helper(1, &count, 5) + helper(2, &count, 5); }
int other_twin(int) __attribute__((alias("twin")));
int heap_size;
int main(int count, char **words) { return twin(count); }
"""
GO = """package main
//go:noinline
func work(depth int) int {
    var pad [64]int
    if depth == 0 { return 0 }
    pad[depth%64] = work(depth-1)
    return pad[1]
}
func main() { println(work(1000)) }
"""


def find(path, **wanted):
    with open(path, "rb") as file:
        return FindSites(**wanted).run([file.fileno()])


def listing(path, function):
    """Text by address, and the file offset of the first."""
    span = [
        f"--start-address={function.address}",
        f"--stop-address={function.address + function.size}",
    ]
    command = [needs.tool("objdump"), "-dF", "--no-show-raw-insn", *span, path]
    text = subprocess.check_output(command, text=True)
    lines = re.findall(r"(?m)^ *([0-9a-f]+):\t(.*)", text)
    return {int(at, 16): line for at, line in lines}, int(
        re.search(r"Offset: (\w+)\):", text)[1], 16
    )


@pytest.mark.parametrize("flags", [[], ["-no-pie"], ["-static", "-w"], ["-fuse-ld=lld"]])
def test_a_probe_moves_to_an_emulated_instruction_and_finds_its_arguments(build, flags):
    program = build("probed.c", "-pthread", *flags)
    sites = find(program, functions={"moved": 2, "stepped": 2, "forked": 1}, exits=True)
    moved, stepped, forked = map(sites.function, ("moved", "stepped", "forked"))
    text, offset = listing(program, moved)
    assert text[moved.entry.address].startswith("jne")
    assert moved.entry.offset - offset == moved.entry.address - moved.address
    assert (moved.entry.sp_moved, moved.entry.arguments) == (
        24,
        (Argument("rax"), Argument("rsi", -7)),
    )
    assert (moved.paired.address, moved.paired.emulated) == (moved.address, False)
    assert (stepped.entry.address, stepped.entry.emulated) == (stepped.address, False)
    assert [(e.tail_call, e.callee, e.site.condition) for e in forked.exits] == [
        (True, stepped.address, 5),
        (False, 0, None),
    ]
    assert forked.entry_apart.address == forked.address != forked.entry.address
    assert sites.dynamic == ("-static" not in flags)


@pytest.mark.parametrize(
    "library", ["libc.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"]
)
def test_allocators_are_probed_without_single_steps_and_no_return_is_missed(library):
    path = needs.file(f"{LIBRARIES}/{library}")
    sites = find(path, functions={"malloc": 1, "free": 1, "realloc": 2, "_Znwm": 1}, exits=True)
    for name in ("malloc", "free", "realloc"):
        function = sites.function(name)
        text, _ = listing(path, function)
        assert function.entry.emulated and EMULATED.match(text[function.entry.address]), name
        before = [line for at, line in text.items() if at < function.entry.address]
        assert not any(line.startswith(("j", "call", "ret")) for line in before)
        returns = {way.site.address for way in function.exits if not way.tail_call}
        assert returns & text.keys() == {
            at for at, line in text.items() if "ret" in line.split()[:2]
        }
    assert not any(function.paired for function in sites.functions)


@pytest.mark.parametrize("library", ["libc.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"])
def test_results_are_seen_on_every_way_out_and_first_instructions_are_left_to_others(library):
    path = needs.file(f"{LIBRARIES}/{library}")
    sites = find(path, functions={"malloc": 1, "calloc": 2}, results=["malloc", "calloc"])
    for function in sites.functions:
        assert function.entry.emulated and function.entry.address > function.address
        assert function.entry.address not in {way.site.address for way in function.exits}
        assert all(len(way.site.arguments) == 1 for way in function.exits)
    assert len(sites.functions) == 2


TAIL_CALLS = """
#include <string.h>
char *next;
void *take(size_t size) { return (next += size) - size; }
void *take_twice(size_t size) { return take(2 * size); }
void *take_zeros(size_t size) { return memset(take(size), 0, size); }
"""


@pytest.mark.parametrize("flag", ["-fplt", "-fno-plt"])
def test_results_are_followed_through_the_loaders_tables(tmp_path, flag):
    library, names = tmp_path / "take.so", ["take", "take_twice", "take_zeros"]
    compiler = [needs.tool("gcc"), "-O2", "-shared", "-fPIC", flag, "-xc", "-", "-o", library]
    subprocess.run(compiler, input=TAIL_CALLS, text=True, check=True)
    sites = find(library, functions=dict.fromkeys(names, 1), results=names)
    take, twice, zeros = map(sites.function, names)
    assert twice.exits == take.exits and take.exits[0].site.arguments == (Argument("rax"),)
    [way_out] = zeros.exits
    assert way_out.site.arguments == (Argument("rdi"),) and not way_out.tail_call


def test_copies_match_and_cold_parts_and_aliases_do_not_count(tmp_path):
    program = tmp_path / "copies"
    compiler = [needs.tool("gcc"), "-O3", "-xc", "-", "-o", program]
    subprocess.run(compiler, input=SOURCE, text=True, check=True)
    symbols = subprocess.check_output([needs.tool("nm"), program], text=True)
    assert re.search(r"helper\.\S*cold", symbols) and re.search(
        r"helper\.(isra|constprop)", symbols
    )
    sites = find(
        program, functions={"helper": 1, "twin": 1, "other_twin": 1}, symbols=["heap_size"]
    )
    assert [(f.names, f.clone) for f in sites.functions] == [
        (("helper",), True),
        (("twin", "other_twin"), False),
    ]
    assert f"{sites.symbols['heap_size']:x} B heap_size" in symbols
    assert [f.names for f in find(program, patterns=["hel*"]).functions] == [("helper",)]

    debug = tmp_path / "copies.debug"
    subprocess.run([needs.tool("objcopy"), "--only-keep-debug", program, debug], check=True)
    subprocess.run([needs.tool("strip"), program], check=True)
    assert not find(program, patterns=["hel*"]).functions
    with open(program, "rb") as binary, open(debug, "rb") as names:
        found = FindSites(functions={"helper": 1}).run([binary.fileno(), names.fileno()])
    assert found.functions == sites.functions[:1]


def test_go_is_probed_past_its_stack_check_and_gets_no_return_probe(tmp_path):
    (tmp_path / "work.go").write_text(GO)
    environment = {"HOME": str(tmp_path), "GOCACHE": "/tmp/ebpfprof-go-cache"} | dict(os.environ)
    subprocess.run(
        [needs.tool("go"), "build", "work.go"], cwd=tmp_path, env=environment, check=True
    )
    sites = find(tmp_path / "work", functions={"main.work": 1}, exits=True)
    function = sites.function("main.work")
    text, _ = listing(tmp_path / "work", function)
    assert sites.own_convention and function.paired is None and not function.reentered
    assert function.entry.address > next(at for at, line in text.items() if line.startswith("jbe"))
    assert [way.tail_call for way in function.exits] == [False, False]


def test_markers_are_those_that_readelf_lists():
    path = needs.file("/usr/bin/python3").resolve()
    notes = subprocess.check_output([needs.tool("readelf"), "-n", path], text=True)
    listed = re.findall(r"Name: (gc__\w+)\s+Location: (\w+), .*\s+Arguments: (-?\d)@", notes)
    markers = find(path, markers=["python:gc__*"]).markers
    assert len(listed) == 2 and all(marker.site.semaphore for marker in markers)
    assert [(m.name, m.site.address, m.site.arguments[0].size) for m in markers] == [
        (name, int(address, 16), int(size)) for name, address, size in listed
    ]


@pytest.mark.parametrize(
    ("text", "argument"),
    [
        ("-4@%r12d", Argument("r12", 0, -4)),
        ("1@%sil", Argument("rsi", 0, 1)),
        ("-4@$-1", Argument("", -1, -4)),
        ("8@-0x10(%rbp)", Argument("rbp", -16, 8, True)),
        ("4@8(%rax,%rdx,4)", Argument("rax", 8, 4, True, "rdx", 4)),
        ("1@%ah", Argument(size=0)),
        ("8f@%xmm0", Argument(size=0)),
        ("8@%fs:8", Argument(size=0)),
    ],
)
def test_forms_of_marker_arguments(text, argument):
    assert parse_argument(text, 0, None) == argument
