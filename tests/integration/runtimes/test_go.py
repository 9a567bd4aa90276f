"""Go's names against its own runtime and its symbol table, and its stacks in real profiles."""

import json
import random
import struct
import subprocess
from collections import Counter

import numpy as np
import pytest

from ebpfprof.runtimes.go import x86_64 as go_rows
from ebpfprof.runtimes.go.worker.functions import GoFunctions
from ebpfprof.runtimes.go.worker.module import find_module, is_go
from ebpfprof.worker.elf.file import BadBinary, ElfFile
from ebpfprof.worker.symbolize.sources import SymbolSources
from ebpfprof.worker.unwind.table import UNSUPPORTED, TableBuilder
from tests import needs, profiling
from tests.integration.runtimes.go_programs import STRIPPED, build_go
from tests.unit.worker import naming

RELEASES = pytest.mark.parametrize("release", ["debian", "current"])
CURRENT_FIRST = pytest.mark.parametrize(
    "release", ["current", pytest.param("debian", marks=pytest.mark.long)]
)
TABLES_ONLY = [*profiling.CPU_ONLY, "--hz", "1999", "--unwind", "dwarf"]
MAIN = ("runtime.goexit", "runtime.main", "main.main")


@RELEASES
def test_a_stripped_program_is_named_as_its_runtime_names_it(release):
    program = build_go(release, "tour", *STRIPPED)
    frames = json.loads(subprocess.check_output([program, "callers", "0"]))
    physical = [frame["PC"] for frame in frames if frame["Func"] is not None]
    # The runtime reports the pc of the innermost inlined frame, and made-up ones for its callers.
    pcs = [f["PC"] for n, f in enumerate(frames) if n == 0 or frames[n - 1]["Func"] is not None]
    assert len(pcs) == len(physical) < len(frames)
    chains = naming.names(pcs, program).symbols
    ours = [(s.function, s.file, s.line) for chain in chains for s in reversed(chain)]
    assert ours == [(frame["Function"], frame["File"], frame["Line"]) for frame in frames]
    assert "main.generic[...]" in [function for function, _, _ in ours]


@RELEASES
@pytest.mark.parametrize(
    ("source", "flags"),
    [
        ("tour", ()),
        ("mixed", ()),
        pytest.param("tour", ("-buildmode=pie",), marks=pytest.mark.long),
        pytest.param("mixed", ("-buildmode=pie",), marks=pytest.mark.long),
        pytest.param(
            "mixed", ("-buildmode=pie", "-ldflags=-extldflags=-fuse-ld=lld"), marks=pytest.mark.long
        ),
    ],
)
def test_stripping_changes_no_name_and_no_place(release, source, flags, tmp_path):
    program, stripped = build_go(release, source, *flags), tmp_path / "stripped"
    naming.run("strip", "-o", stripped, program)
    listed = naming.nm(program)
    plain = {n: r for n, r in listed.items() if n.startswith(("main.", "runtime.gc")) and r}
    plain = {name: extent for name, extent in plain.items() if not {"[", "·"} & set(name)}
    addresses = [extent[len(extent) // 2] for extent in plain.values()]
    found = naming.names(addresses, stripped).symbols
    assert len(found) > 50 and found == naming.names(addresses, program).symbols
    assert [chain[0].function for chain in found] == [name.removesuffix(".abi0") for name in plain]
    # Go leaves some inlined calls out of its DWARF, so only the innermost line is compared.
    places = naming.llvm_places(program, addresses)
    lines = [(c[-1].line, p[-1][2]) for c, p in zip(found, places, strict=True) if p[-1][2]]
    assert len(lines) > 50 and all(ours == theirs for ours, theirs in lines)
    with naming.opened(stripped) as (file,):
        sources = SymbolSources.of(ElfFile(file))
        for name in ("runtime.mallocgc", "runtime.gcMarkTermination", "runtime.newproc"):
            assert sources.find(name).address == listed[name].start
        assert sources.find("runtime.nanotime1").address == listed["runtime.nanotime1.abi0"].start
        assert sources.find("mallocgc") is None


def with_moduledata(change, folder):
    """The tour, and a copy of it in which `change` has had its way with the words of moduledata."""
    program = build_go("current", "tour")
    with naming.opened(program) as (file,):
        elf = ElfFile(file)
        module = SymbolSources.of(elf).find("runtime.firstmoduledata").address
        (at,) = [
            s.offset + module - s.address for s in elf.segments if 0 <= module - s.address < s.size
        ]
    image = bytearray(program.read_bytes())
    struct.pack_into("<56Q", image, at, *change(struct.unpack_from("<56Q", image, at))[:56])
    (folder / "changed").write_bytes(image)
    return program, folder / "changed"


def code_of_main(program):
    return [at for name, code in naming.nm(program).items() if name[:5] == "main." for at in code]


@pytest.mark.parametrize("added", [3, 9], ids=["as in Go 1.27", "further"])
def test_inlined_calls_are_found_when_gofunc_moves(added, tmp_path):
    program, moved = with_moduledata(lambda w: w[:38] + (w[37],) * added + w[38:], tmp_path)
    found = naming.names(code_of_main(program), moved)
    assert found == naming.names(code_of_main(program), program)
    assert found.problem is None and max(map(len, found.symbols)) > 1


def test_without_gofunc_the_loss_of_inlined_calls_is_said(tmp_path):
    program, changed = with_moduledata(lambda w: w[:38] + (w[37],) * 18, tmp_path)
    found, truth = (naming.names(code_of_main(program), each) for each in (changed, program))
    assert "inlined calls" in found.problem
    for ours, right in zip(found.symbols, truth.symbols, strict=True):
        assert ours == right or [(s.function, s.line) for s in ours] == [(right[0].function, None)]


def test_an_unknown_layout_is_said_and_names_nothing_wrongly(tmp_path):
    program, changed = with_moduledata(lambda w: (*w[:19], 0, 0, *w[19:]), tmp_path)
    naming.run("strip", changed)
    found = naming.names(code_of_main(program), changed)
    assert "not understood" in found.problem
    assert not any(chain[0].named for chain in found.symbols)


def test_c_is_not_go():
    with naming.opened(needs.tool("ls")) as (file,):
        assert not is_go(ElfFile(file))


@pytest.mark.parametrize("rounds", [40, pytest.param(1500, marks=pytest.mark.long)])
def test_a_damaged_table_is_refused_or_read(rounds, monkeypatch):
    chance, outcomes = random.Random(1), Counter()
    with naming.opened(build_go("current", "tour", *STRIPPED)) as (file,):
        elf = ElfFile(file)
        module = find_module(elf)
        addresses = GoFunctions(elf, module).starts[::20].astype(np.uint64) + np.uint64(20)
        for _ in range(rounds):
            table = bytearray(module.table[: chance.choice([None] * 8 + [50, 100_000])])
            reach, count = chance.choice([(72, 1), (len(table), 30), (len(table), 3000)])
            for _ in range(count):
                table[chance.randrange(min(reach, len(table)))] = chance.choice([0, 0x80, 0xFF, 7])
            try:
                functions = GoFunctions(elf, module._replace(table=bytes(table)))
            except BadBinary:
                outcomes["refused"] += 1
                continue
            outcomes["named"] += bool(list(functions.symbols(addresses)))
            functions.find("main.main")
            monkeypatch.setattr(GoFunctions, "of", lambda _, functions=functions: functions)
            go_rows.HOOKS.add_unwind_rows(TableBuilder(module.text), elf, None)
    assert outcomes["refused"] and outcomes["named"]


@pytest.mark.parametrize(("limit", "value"), [("MAX_DEPTH_CHANGES", 5), ("MAX_ROWS", 5000)])
def test_depths_beyond_a_limit_are_unknown_and_not_wrong(monkeypatch, limit, value):
    def rules():
        builder = TableBuilder(int(functions.starts[0]))
        go_rows._add_depths(builder, functions)
        return [
            builder.rule_at(int(address)) for address in (functions.starts + functions.ends) // 2
        ]

    with naming.opened(build_go("current", "tour", *STRIPPED)) as (file,):
        functions = GoFunctions.of(ElfFile(file))
        whole = rules()
        monkeypatch.setattr(go_rows, limit, value)
        assert {cut for cut, rule in zip(rules(), whole, strict=True) if cut != rule} == {
            UNSUPPORTED
        }


def tour(release, scene, path):
    program = build_go(release, "tour", *STRIPPED)
    profile = profiling.run(path / "go.ebpfprof", [program, scene, "0.5"], TABLES_ONLY)
    assert profile.complete > 0.97
    return profile


def all_are_under(profile, function, *callers):
    stacks = profile.under(function)
    return stacks and profiling.under(stacks, *callers, function).total() > 0.95 * stacks.total()


@CURRENT_FIRST
def test_stacks_lead_out_of_the_vdso(release, tmp_path):
    profile = tour(release, "clock", tmp_path)
    assert all_are_under(profile, "time.now", *MAIN, "main.clock", "time.Now")
    in_vdso = [w for stack, w in profile.under("time.now").items() if stack[-1] != "time.now"]
    assert sum(in_vdso) > 0.1 * profile.stacks.total()


@CURRENT_FIRST
def test_stacks_lead_out_of_a_signal_handler(release, tmp_path):
    profile = tour(release, "signals", tmp_path)
    handled = profile.under("runtime.sigtramp")
    assert handled and profiling.under(handled, *MAIN, "main.signals").total() > handled.total() / 2


@CURRENT_FIRST
def test_the_system_stack_leads_to_its_goroutine_or_is_a_root(release, tmp_path):
    profile = tour(release, "growth", tmp_path)
    assert profile.under(*MAIN, "main.growth", "runtime.systemstack", "runtime.Stack.func1")
    assert {stack[1] for stack in profile.under("runtime.copystack")} <= {
        "runtime.morestack",
        "runtime.goexit",  # The collector shrinks stacks.
    }
    assert profile.under("runtime.morestack", "runtime.newstack", "runtime.copystack")


@RELEASES
@pytest.mark.parametrize("flags", [(), pytest.param(("-buildmode=pie",), marks=pytest.mark.long)])
def test_stacks_cross_cgo_in_both_directions(release, flags, tmp_path):
    program = build_go(release, "mixed", *flags)
    profile = profiling.run(tmp_path / "go.ebpfprof", [program], TABLES_ONLY)
    callers = ("runtime.goexit", "main.goOuter", "runtime.cgocall", "runtime.asmcgocall", "c_outer")
    assert all_are_under(profile, "c_work", *callers)
    assert all_are_under(profile, "main.goInner", *callers, "crosscall2", "runtime.cgocallback")
