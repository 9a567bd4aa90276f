"""Our rows equal readelf's, on real libraries."""

import re
import subprocess

import numpy as np
import pytest

from ebpfprof.common.unwind_rules import Rule, RuleKind, Saved
from ebpfprof.worker.elf.file import ElfFile
from ebpfprof.worker.unwind import unwind_table
from ebpfprof.worker.unwind.entries import function_ranges
from ebpfprof.worker.unwind.table import ROOT, SIGNAL
from tests import needs
from tests.needs import LIBRARIES

REGISTERS = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp"]
REGISTERS += [f"r{number}" for number in range(8, 16)]
PLT = (
    "DW_OP_breg7 (rsp): 8; DW_OP_breg16 (rip): 0; DW_OP_lit15; DW_OP_and; DW_OP_lit11; "
    "DW_OP_ge; DW_OP_lit3; DW_OP_shl; DW_OP_plus"
)
INDEXED = (
    "DW_OP_breg7 (rsp): 8; DW_OP_breg9 (r9): 0; DW_OP_lit8; DW_OP_mul; DW_OP_plus; "
    "DW_OP_deref; DW_OP_plus_uconst: 8"
)
LINEAR = r"DW_OP_breg(\d+) \(\w+\): (-?\d+)((?:; DW_OP_deref)*)(?:; DW_OP_plus_uconst: (\d+))?"


def readelf(path, dump):
    command = [needs.tool("readelf"), f"--debug-dump={dump}", "--debug-dump=no-follow-links", path]
    return subprocess.run(command, capture_output=True, text=True).stdout


def tables(path):
    """For each FDE its bounds, its column names, and its rows as lines."""
    cies = {}
    for block in readelf(path, "frames-interp").split("\n\n"):
        title, *lines = block.strip("\n").split("\n")
        if " CIE" in title:
            cies[title[:8]] = lines
        elif fde := re.search(r"cie=(\w+) pc=(\w+)\.\.(\w+)", title):
            lines = lines or [cies[fde[1]][0], fde[2] + cies[fde[1]][1][16:]]
            yield int(fde[2], 16), int(fde[3], 16), lines[0], lines[1:]


def expressions_at(programs, start, pc):
    """The expressions in force at an address, read from readelf's listing of the FDE."""
    at = programs.index(f" pc={start:016x}..")
    current, remembered = {}, []
    for line in programs[at : programs.index("\n\n", at)].split("\n"):
        if "advance_loc" in line and int(line.split()[-1], 16) > pc:
            break
        if match := re.search(r"def_cfa_expression \((.*)\)", line):
            current["CFA"] = match[1]
        elif match := re.search(r"DW_CFA_expression: r\d+ \((\w+)\) \((.*)\)", line):
            current[match[1].replace("rip", "ra")] = match[2]
        elif "remember_state" in line:
            remembered.append(dict(current))
        elif "restore_state" in line:
            current = remembered.pop()
    return current


def expected_rule(names, line, expressions):
    cells = dict(zip(names.split()[1:], re.sub(r" \(\w+\)", "", line).split(), strict=True))
    kind = RuleKind.CFA
    if cells["ra"] == "u":
        return ROOT
    if cells["CFA"] != "exp":
        register, offset = re.fullmatch(r"(\w+)([+-]\d+)", cells["CFA"]).groups()
        cfa = (REGISTERS.index(register), int(offset), 0, 0)
    elif expressions["CFA"] == PLT:
        return Rule(RuleKind.PLT, 7, 8, 0, 11, Saved.AT_CFA, -8)
    elif expressions["CFA"] == INDEXED:
        kind, cfa = RuleKind.INDEXED, (9, 8, 1, 8)
    else:
        register, offset, derefs, addend = re.fullmatch(LINEAR, expressions["CFA"]).groups()
        cfa = (int(register), int(offset), derefs.count("deref"), int(addend or 0))
    if cfa == (7, 160, 1, 0):
        return SIGNAL

    def place(name):
        cell = cells.get(name, "u")
        if cell in ("u", "s"):
            return Saved.SAME, 0
        if cell == "exp":
            register, offset, _, _ = re.fullmatch(LINEAR, expressions[name]).groups()
            return Saved.AT_REGISTER + int(register), int(offset)
        if cell[0] == "r":
            return Saved.IN_REGISTER + int(cell[1:]), 0
        assert cell[0] == "c"
        return Saved.AT_CFA, int(cell[1:])

    ra, fp, base, sp = map(place, ("ra", "rbp", "rbx", "rsp"))
    if sp[0] != Saved.SAME:
        # Our CFA is the caller's sp, so places that were counted from readelf's CFA move.
        ra, fp, base, sp = (
            (Saved.AT_REGISTER + cfa[0], cfa[1] + offset) if how == Saved.AT_CFA else (how, offset)
            for how, offset in (ra, fp, base, sp)
        )
        cfa = (sp[0] & 15, sp[1], int(sp[0] < Saved.IN_REGISTER), 0)
    return Rule(kind, *cfa, *ra, *fp, *base)


def assert_equal_to_readelf(path, truth_from=None):
    with open(path, "rb") as file, open(truth_from or path, "rb") as debug_file:
        elf, debug = ElfFile(file.fileno()), ElfFile(debug_file.fileno())
        table, ranges = unwind_table(elf, debug), function_ranges(elf, debug)
    ours = [Rule(*row) for row in table.rules[list(Rule._fields)].tolist()]
    numbers = {rule: number for number, rule in enumerate(ours)}
    bounds, rows, known, programs = [], [], {}, None
    for start, end, names, lines in tables(truth_from or path):
        bounds.append((start, end))
        pcs = [int(line[:16], 16) for line in lines]
        for pc, following, line in zip(pcs, [*pcs[1:], end], lines, strict=True):
            key = (names, line[16:])
            if pc >= min(following, end):
                continue
            if "exp" in line:
                programs = programs or readelf(truth_from or path, "frames")
                known[key] = numbers[expected_rule(*key, expressions_at(programs, start, pc))]
            elif key not in known:
                known[key] = numbers[expected_rule(*key, {})]
            rows.append((pc, min(following, end) - 1, known[key]))
    firsts, lasts, expected = np.array(rows).T
    found = table.pcs.searchsorted(firsts - table.origin, "right") - 1
    # glibc's CFI gives __start_context a caller, which the table corrects.
    kept = table.rules["kind"][table.rule_indexes[found - 1]] != RuleKind.BEFORE_ROOT
    assert np.count_nonzero(~kept) <= 1
    firsts, lasts, expected, found = (column[kept] for column in (firsts, lasts, expected, found))
    assert [hex(pc) for pc in firsts[table.rule_indexes[found] != expected]] == []
    assert (table.pcs[found + 1] > lasts - table.origin).all()
    return table, sorted(bounds), list(zip(*(column.tolist() for column in ranges), strict=True))


@pytest.mark.parametrize(
    "name", ["libc.so.6", "libstdc++.so.6", "libcrypto.so.3", "libLLVM-14.so.1"]
)
def test_libraries(name):
    table, bounds, ranges = assert_equal_to_readelf(needs.file(f"{LIBRARIES}/{name}"))
    assert ranges == [(start, end) for start, end in bounds if start < end]
    assert (np.diff(table.pcs.astype(np.int64)) > 0).all()
    assert (table.rule_indexes[1:] != table.rule_indexes[:-1]).all()
    assert table.rule_indexes[-1] == 0
    assert table.rules[0]["kind"] == RuleKind.NONE


@pytest.mark.parametrize(
    "flags",
    [
        ["-fuse-ld=lld"],
        ["-static"],
        ["-no-pie", "-mstackrealign", "-mincoming-stack-boundary=3"],
        ["-g", "-fno-asynchronous-unwind-tables"],
        ["-g", "-gdwarf64", "-fno-dwarf2-cfi-asm", "-fno-asynchronous-unwind-tables"],
    ],
    ids=" ".join,
)
def test_programs(build, flags):
    _, bounds, ranges = assert_equal_to_readelf(build("cfi_tour.c", *flags))
    assert ranges == bounds


def test_debug_frame_from_a_debug_file(build, tmp_path):
    program = build("cfi_tour.c", "-g", "-fno-asynchronous-unwind-tables")
    debug, stripped, objcopy = tmp_path / "debug", tmp_path / "stripped", needs.tool("objcopy")
    subprocess.run([objcopy, "--only-keep-debug", program, debug], check=True)
    subprocess.run([objcopy, "--strip-all", program, stripped], check=True)
    _, bounds, ranges = assert_equal_to_readelf(stripped, truth_from=debug)
    assert len(bounds) >= 5
    assert set(bounds) < set(ranges)
